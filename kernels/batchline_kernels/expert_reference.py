from batchline_kernels.layer_reference import Groups as Groups  # MOVED
from batchline_kernels.layer_reference import group_by_expert as group_by_expert  # MOVED
from batchline_kernels.layer_reference import grouped_matmul as grouped_matmul  # MOVED
from batchline_kernels.layer_reference import each_expert_in_turn as each_expert_in_turn  # MOVED
