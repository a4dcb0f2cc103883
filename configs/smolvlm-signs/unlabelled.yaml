# The same scenes and budget as grpo.yaml, without any answer or box.
extends: grpo.yaml
data: signs:split=train,seed=1,count=240,backgrounds=photos,labelled=0
output_dir: runs/smolvlm-signs/unlabelled
unlabelled: true
