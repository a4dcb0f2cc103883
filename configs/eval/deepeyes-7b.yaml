# Table 8 of the RTWI paper, which is the online replay in each summary.
default_settings: !config conversations/deepeyes.yaml
model: ChenShawn/DeepEyes-7B
data: [vstar, hrbench-4k, hrbench-8k]
out: runs/paper/deepeyes-7b
budget: 32
tau: 1.0
