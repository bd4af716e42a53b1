from batchline_kernels.layer_reference import Draws as Draws  # MOVED
from batchline_kernels.layer_reference import random_bits as random_bits  # MOVED
from batchline_kernels.layer_reference import gumbel_max as noise_race  # MOVED
from batchline_kernels.layer_reference import exponential_noise as waiting_times  # MOVED
