extends: deepeyes-47k.yaml
data: visualprobe-train # CC BY-NC 4.0
max_pixels: 2000000 # as in Mini-o3, so that most details need a zoom
mask_over_turn: true
max_steps: 300
