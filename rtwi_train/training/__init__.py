"""Cold-start SFT and GRPO."""

import rtwi_train.models.device  # noqa: F401 - it must come before trl
