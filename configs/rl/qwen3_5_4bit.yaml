# Grade-school maths with Qwen3.5-9B in 4 bits on one GPU. It has not been run.
# It needs pip install "sapwood[data,rewards,qlora]".
extends: qwen3_5.yaml
model:
  name: Qwen/Qwen3.5-9B
  quantization: nf4
