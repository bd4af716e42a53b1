# @package _global_
# What Quest loses against the bytes that it saves. The one request is too little to time.
defaults:
  - override /workload: fixed

sparse: quest
quality: {measure: true}
workload: {num_requests: 1, input_len: 512, output_len: 8}
hydra:
  sweeper:
    params:
      sparse_blocks: 4,8,16,32
