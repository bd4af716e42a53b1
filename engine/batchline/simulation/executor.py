from batchline.clock import VirtualClock
from batchline.config import EngineConfig
from batchline.engine import Engine, Executed
from batchline.scheduling import make_scheduler
from batchline.scheduling.plan import Plan
from batchline.simulation.cost_model import CostModel


class SimulatedExecutor:
    """Computes nothing: it moves the clock on by the step's cost, and every token is 0."""

    def __init__(self, costs: CostModel, clock: VirtualClock) -> None:
        self.costs, self.clock = costs, clock
        self.useful_flops = self.bytes_read = 0.0

    def run(self, plan: Plan) -> Executed:
        cost = self.costs.step(plan.spans)
        self.clock.wait_until(self.clock.now() + cost.seconds)
        self.useful_flops += cost.useful_flops
        self.bytes_read += cost.bytes_read
        return Executed([0 for span in plan.spans if span.samples])

    def utilisation(self, seconds: float) -> dict[str, float]:
        return {
            "flop_utilisation": self.useful_flops / (seconds * self.costs.peak_flops),
            "bandwidth_utilisation": self.bytes_read
            / (seconds * self.costs.hardware.peak_bandwidth),
        }


def simulated_engine(config: EngineConfig, costs: CostModel) -> Engine:
    clock = VirtualClock()
    scheduler = make_scheduler(
        config, costs.size_pool(config), costs.shape.usable_context(config.max_model_len)
    )
    return Engine(scheduler, SimulatedExecutor(costs, clock), clock)
