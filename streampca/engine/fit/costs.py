"""The constants that plans are made from. They shape speed and memory, and never accuracy."""

from streampca.arrays import MIB

# ---- Rough rates, which only have to rank the solvers.

#: Operations in a second.
DENSE_RATE, SPARSE_RATE = 200e9, 40e9
#: Bytes in a second.
LOCAL_READ_RATE, REMOTE_READ_RATE = 4e9, 2e8
#: LAPACK's operations for a whole decomposition, over n³.
DECOMPOSITION_OPERATIONS = 25
#: A Krylov search in memory: its operations for each value and vector, and its seconds for each
#: value, which it spends waiting for memory.
SEARCH_OPERATIONS, SEARCH_SECONDS_PER_VALUE = 40, 1e-8
#: The k that is assumed where a share is asked for.
USUAL_COUNT = 64

# ---- Choosing the solver.

#: Up to this width the n × n sums cost little, and they make a model that can be updated.
ALWAYS_COVARIANCE = 2048
#: Past it, such a model is worth this many times another solver's seconds, and these more.
COVARIANCE_FACTOR, COVARIANCE_GRACE_SECONDS = 2, 0.5
#: Below this many values, float32 products save too little to be worth a look.
LEAST_FLOAT32_VALUES = 8 * MIB

#: The kernel takes a tenth of a second to start. It wins that back on this many values, or this
#: many operations, if the job is run a few times or has a few updates to come.
LEAST_COMPILED_VALUES, LEAST_COMPILED_OPERATIONS = 8 * MIB, 4e9

# ---- Memory.

#: What LLVM takes up once it is loaded.
COMPILER_BYTES = 70e6
#: The running tasks' own sums take this much in all, unless that leaves fewer than these.
ALL_SUMS, FEW_SUMS = 512 * MIB, 8
#: What each solver holds for each of the input's columns: labels, means, scales and selections.
COLUMN_BYTES = {"covariance": 100, "gram": 120, "iterative": 200}
#: The copies of a block that are made on its way: always; to preprocess it; to select its
#: columns; and to fill its gaps.
BLOCK_COPIES, PREPROCESSING_COPIES, SELECTING_COPIES, FILLING_COPIES = 1.25, 1, 0.5, 3
#: A task's buffers are rounded up to whole huge pages, which adds at most this much.
PAGE_SLACK = 8 * MIB
#: More tasks at once than any machine has threads.
MOST_SLOTS = 2**16

# ---- The covariance solver.

#: With `missing="mean"` the sums are three matrices, and merging them takes three copies.
GAP_MATRICES = 3
#: A block for the kernel has this many bytes: it stays in cache, and outlasts Python's part in it.
KERNEL_BLOCK_BYTES = 4 * MIB
#: BLAS needs a block this tall to pay for touching the n × n sums, or these bytes if that is more.
TALL_BLOCK_ROWS, BLAS_BLOCK_BYTES = 2048, 8 * MIB
#: The same height for sparse rows, and the least height where the budget is tight.
TALL_SPARSE_ROWS, SHORT_BLOCK_ROWS = 1024, 64
#: A block takes at most this share of the room, and these bytes.
BLOCK_SHARE, MOST_BLOCK_BYTES = 1 / 8, 256 * MIB
#: Reading may take this share of the room that is left, so that some sums can wait beside it.
READING_SHARE = 0.8
#: A task pays once for sums of its own, so it takes this many rows for each column,
ROWS_PER_COLUMN = 64
#: up to these many, of dense and of sparse rows.
ENOUGH_DENSE_ROWS, ENOUGH_SPARSE_ROWS = 2**14, 2**17
#: Past this width, scattered additions to the sums miss the cache, and take so many times as long.
CACHED_SPARSE_WIDTH, UNCACHED_SLOWDOWN = 4096, 4
#: Sums this small may wait for their turn, so that no core does.
SMALL_SUMS = 8 * MIB
#: Up to this width, float64 products keep up with the reading, and float32 has nothing to offer.
NARROW_WIDTH = 16

# ---- The look at the first rows.

#: It takes about so many rows from the start of each of so many tasks.
LOOK_ROWS, LOOK_TASKS = 1024, 2
#: It finds this many components of a share, and these spare ones, in so many steps.
LOOK_COUNT, LOOK_SPARE, LOOK_STEPS = 24, 8, 2
#: What it allows for the dither and for runs of uneven squares; and for the bias, over the squares.
UNEVEN_RUNS, USUAL_BIAS = 1.2, 0.25

# ---- The Gram solver.

#: A task takes at least the first number of columns, and at most the second.
GRAM_TASK_COLUMNS = (8192, 2**16)
#: The tasks in a wave.
GRAM_WAVE = 8
#: One product takes this many values, within these numbers of columns.
GRAM_PRODUCT_VALUES, GRAM_PRODUCT_COLUMNS = 16 * MIB, (256, 2048)
#: The columns of so many products are read at once.
GRAM_PRODUCTS_PER_READ = 4
#: The seconds that it takes to centre a value, in both passes.
GRAM_SECONDS_PER_VALUE = 2e-9
#: With fewer rows, the product is not what takes the time, and float32 gains nothing.
GRAM_FLOAT32_ROWS = 512
#: A retained share is planned at this k, and checked again once k is known.
GRAM_USUAL_COUNT = 128
#: Rows that are staged are read in tasks of this size, and take at most this share of the room.
STAGING_TASK_BYTES, STAGING_SHARE = 4 * MIB, 0.8
#: A staged sparse value takes about this many times its own bytes: its index, and two layouts.
STAGED_SPARSE_COST = 6
#: Past this many files, opening each for each task costs more than reading them whole once.
FEW_FILES = 8

# ---- The iterative solver.

USUAL_PASSES, MOST_PASSES = 12, 300
#: A share starts with this many vectors, and usually ends with so many times as many.
FIRST_BLOCK, SHARE_GROWTH = 32, 8
#: A task pays once for its own product, so it reads this many times that product's bytes.
TASK_TO_PRODUCT = 32
#: In blocks of vectors: the least basis; the most that helps; the temporaries of a step.
LEAST_BASIS, USEFUL_BASIS, STEP_TEMPORARIES = 3, 6, 6
#: A basis of this many vectors is cheap, whatever the block.
CHEAP_BASIS = 1024
#: The operations of one step on the basis, over n·block².
STEP_OPERATIONS = 60
