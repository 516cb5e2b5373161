"""The plan of the iterative solver."""

from bisect import bisect_right
from functools import partial

from streampca.engine import tasks
from streampca.engine.plan.demand import DENSE_RATE, SPARSE_RATE, Demand, Plan, slots_in
from streampca.engine.tasks import Cuts
from streampca.moments.summariser import Method
from streampca.solvers.krylov import block_for, projection_bytes

_USUAL_PASSES = 12


def _basis_bytes(width: int, vectors: int) -> int:
    return 8 * width * vectors + projection_bytes(vectors)


def plan_iterative(demand: Demand) -> Plan:
    source, budget = demand.source, demand.budget
    rows, width = source.shape[0], demand.feed.width
    is_share = isinstance(demand.settings.n_components, float)
    block = min(width, 32 if is_share else block_for(demand.count or min(rows, width)))
    base, vector, step = demand.base_bytes(200), 8 * width, tasks.streaming_rows(source)
    own = 2 * block * vector + demand.block_bytes(step)
    longest = tasks.longest_task(source, (budget - base - own) / 3, step)
    least = int(32 * block * vector / tasks.row_bytes_of(source))
    cuts = Cuts.of(source, longest, least_rows=least)
    task = own + tasks.reading_bytes(source, cuts.task_rows, step)
    # In blocks: the waiting sums of a pass, or else the temporaries of a step and a restart.
    fixed = base + task + 6 * block * vector
    spare = (budget - fixed) / 2
    useful = range(3 * block, 8 * width if is_share else max(6 * block, 1024))
    most = 3 * block + bisect_right(useful, spare, key=partial(_basis_bytes, width))
    basis = _basis_bytes(width, min(most, _USUAL_PASSES * block, width))
    slots = 1 + slots_in(spare, task) if spare >= task else 1
    rate = DENSE_RATE if demand.fill == 1 else SPARSE_RATE
    products = 4 * rows * width * demand.fill * block * (8 if is_share else 1) / rate
    each = 2 * cuts.rereads * demand.read_seconds + products + 60 * width * block**2 / DENSE_RATE
    return Plan(
        "iterative",
        Method(demand.settings.missing, diagonal=True),
        cuts,
        step,
        slots,
        memory=fixed + basis + (demand.busy(slots, cuts.count) - 1) * task,
        budget=budget,
        passes=_USUAL_PASSES * cuts.rereads,
        seconds=_USUAL_PASSES * each,
        most_vectors=most,
    )
