import os

import torch
from accelerate import DistributedType, PartialState


def use_fsdp2():
    """What `fsdp2.yaml` sets. accelerate silently skips FSDP unless it believes that the ranks are GPUs."""

    def backend(self, *args, **kwargs):
        self.device = torch.device("cpu")
        return "gloo", DistributedType.MULTI_GPU

    if not torch.cuda.is_available():
        PartialState._prepare_backend = backend
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"}
    os.environ |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}
