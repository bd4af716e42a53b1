import os
import subprocess
import sys

# More threads than a test machine has cores, so that some wait for one that is not running.
SCRIPT = """
import torch
from batchline_kernels import cpu
from batchline_kernels.cpu import program
from batchline_kernels.cpu.kernel import Variable
from batchline_kernels.cpu.linear import Arena, PackedLinear
from batchline_kernels.verification.cases import make_case

# Starting Numba's threads must leave PyTorch's count alone.
assert cpu.follow_torch_threads() == cpu.follow_torch_threads() == torch.get_num_threads() == 1

torch.manual_seed(0)
linear = PackedLinear(torch.randn(192, 192) / 14, None, Arena())
x, staged, rows = Variable(torch.float32), Variable(torch.float32), Variable(int)
chain = program.Program(40 * linear.calls(out=x, x=x, x_stride=192, staged=staged, rows=rows))
start = torch.randn(150, 192)
case = make_case("chunked_prefill", [700, 300, 40], [1, 70, 5])

def results(threads):
    torch.set_num_threads(threads)
    assert cpu.follow_torch_threads() == threads
    found = [start[:count].clone() for count in (1, 9, 150)]
    for each in found:
        chain({x: each, staged: torch.empty(150 * linear.staged_floats), rows: len(each)})
    return [*found, case.run(cpu)]

alone = results(1)
call_by_call = start
for _ in range(40):
    call_by_call = linear(call_by_call)
assert torch.equal(alone[2], call_by_call)
for threads in (2, 7):
    assert all(map(torch.equal, alone, results(threads))), threads
"""


def test_any_number_of_threads_gives_the_same_bits():
    variables = {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "7", "OMP_WAIT_POLICY": "passive"}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | variables, check=True, timeout=600
    )
