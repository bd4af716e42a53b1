name: fixed
num_requests: 16
input_len: 128
output_len: 32
range_ratio: 1.0 # both lengths are uniform from this share up to 100%
