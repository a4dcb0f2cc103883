# Tables 1 to 3 and 9 to 12 of the RTWI paper. Each summary has the offline votes, and their online replay.
# VisualProbe's answers are free text, so give --judge-url and --judge-model: a judge that runs on other GPUs.
default_settings: !config conversations/qwen3-vl.yaml
model: Qwen/Qwen3-VL-8B-Instruct
data: [vstar, hrbench-4k, hrbench-8k, treebench, mathvision, logicvista, visualprobe]
out: runs/paper/qwen3-vl-8b-instruct
budget: 32
tau: 1.0
