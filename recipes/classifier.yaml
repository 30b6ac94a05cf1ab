# Sentiment from plain sentences. Make the student first:
#   gkd-plus shrink distilbert/distilbert-base-uncased-finetuned-sst-2-english runs/sst2-shrunk --layers 2
model_name_or_path: runs/sst2-shrunk
teacher_model_name_or_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
dataset_name: data/sentences.csv
output_dir: runs/classifier
learning_rate: 1.0e-4
