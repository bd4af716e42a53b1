name: trace
path: null
num_requests: null
skip: 0
time_scale: 1.0
time_unit: null
output_len: 128 # for prompts that come without one
tokenizer: null
