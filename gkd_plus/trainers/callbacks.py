"""Callbacks."""

from dataclasses import replace
from typing import Any

import pandas as pd
import trl

from ..distributed import gathered, rank, world_size
from .on_policy import OnPolicyDistiller


class LogCompletionsCallback(trl.LogCompletionsCallback):
    """Logs the student's completions of evaluation prompts to Weights & Biases or Comet, and keeps them in `table`.

    With a trainer of ours that generates, it takes any data format and is safe on sharded ranks.
    """

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        if not isinstance(trainer, OnPolicyDistiller):
            return super().on_step_end(args, state, control, **kwargs)
        if state.global_step % (self.freq or state.eval_steps):
            return
        read, sampling = trainer._row_reader(self.eval_dataset), trainer._sampling()
        if self.generation_config is not None:
            config = type(sampling.config)(**self.generation_config.to_diff_dict())
            config.update(
                defaults_only=True,
                **{k: getattr(sampling.config, k) for k in ("max_new_tokens", "eos_token_id", "pad_token_id")},
            )
            sampling = replace(sampling, config=config)
        indices = range(rank(), len(self.eval_dataset), world_size())
        prompts = [read(index)[0].prompt or [] for index in indices]
        completions = trainer._sample_student(prompts, sampling, args.seed + rank())
        decode = trainer._plan.student.tokenizer.decode  # type: ignore[attr-defined]
        for _, prompt, completion in sorted(gathered(list(zip(indices, prompts, completions, strict=True)))):
            self.table.append((str(state.global_step), decode(prompt), decode(completion, skip_special_tokens=True)))
        table = pd.DataFrame(self.table, columns=["step", "prompt", "completion"])
        if rank() == 0 and "wandb" in args.report_to:
            import wandb

            wandb.log({"completions": table})
        if rank() == 0 and "comet_ml" in args.report_to:
            trl.trainer.utils.log_table_to_comet_experiment("completions.csv", table)
