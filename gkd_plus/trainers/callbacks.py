"""Callbacks."""

from dataclasses import replace

import pandas as pd
import trl
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..core.distributed import gathered, rank, world_size
from .bridge.training import Bridge


class LogCompletionsCallback(trl.LogCompletionsCallback):
    """Logs the student's completions of evaluation prompts to Weights & Biases or Comet, and keeps them in `table`.

    With a trainer of ours that generates, it takes any data format and is safe on sharded ranks.
    """

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        trainer = self.trainer
        if not isinstance(trainer, Bridge) or trainer.generation_config is None:
            return super().on_step_end(args, state, control, **kwargs)
        if state.global_step % (self.freq or state.eval_steps):
            return
        read, sampling = trainer.row_reader(), trainer.distillation_parts.sampling
        if self.generation_config is not None:
            config = type(sampling.config)(**self.generation_config.to_diff_dict())
            config.update(
                defaults_only=True,
                **{k: getattr(sampling.config, k) for k in ("max_new_tokens", "eos_token_id", "pad_token_id")},
            )
            sampling = replace(sampling, config=config)
        indices = range(rank(), len(self.eval_dataset), world_size())
        rows = [read([self.eval_dataset[index]])[0] for index in indices]
        prompts = [row.prompt for row in rows]
        completions = trainer.distillation_parts.loaded.writer.completions(rows, sampling, args.seed + rank())
        decode = trainer.distillation_parts.plan.student.tokenizer.decode
        for _, prompt, completion in sorted(gathered(list(zip(indices, prompts, completions, strict=True)))):
            self.table.append((str(state.global_step), decode(prompt), decode(completion, skip_special_tokens=True)))
        table = pd.DataFrame(self.table, columns=["step", "prompt", "completion"])
        if rank() == 0 and "wandb" in args.report_to:
            import wandb

            wandb.log({"completions": table})
        if rank() == 0 and "comet_ml" in args.report_to:
            trl.trainer.utils.log_table_to_comet_experiment("completions.csv", table)
