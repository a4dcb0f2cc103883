# Tables 1 to 3 and 9 to 12 of the RTWI paper. Each summary has the offline votes, and their online replay.
model: Qwen/Qwen3-VL-8B-Instruct
data: [vstar, hrbench-4k, hrbench-8k, treebench, mathvision, logicvista, visualprobe]
out: runs/paper/qwen3-vl-8b-instruct
judge_url: http://127.0.0.1:8100/v1 # for VisualProbe's free text: serve a judge here, or name yours
judge_model: Qwen/Qwen2.5-72B-Instruct
budget: 32
tau: 1.0
