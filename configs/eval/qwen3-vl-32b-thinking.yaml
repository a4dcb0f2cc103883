# For the RTWI paper's Figure 5. The authors' code samples models of 32B and more at 1.0, though Table 7 says 0.6.
extends: qwen3-vl-8b-thinking.yaml
model: Qwen/Qwen3-VL-32B-Thinking
out: runs/paper/qwen3-vl-32b-thinking
temperature: 1.0
