{
 "use_cpu": true,
 "bf16": false,
 "report_to": "none",
 "disable_tqdm": true,
 "save_strategy": "steps",
 "optim": "adamw_torch",
 "learning_rate": 0.01,
 "lr_scheduler_type": "constant",
 "max_grad_norm": 0.0,
 "logging_steps": 1,
 "max_steps": 2,
 "per_device_train_batch_size": 4,
 "model_name_or_path": "student",
 "teacher_model_name_or_path": "teacher",
 "max_new_tokens": 4,
 "dataset_name": "rows.jsonl",
 "test_split_size": 0.3,
 "lmbda": 0,
 "use_peft": true,
 "lora_r": 2,
 "save_steps": 1,
 "adam_epsilon": 0.001,
 "eval_metrics": [
  "token_f1"
 ],
 "output_dir": "run"
}