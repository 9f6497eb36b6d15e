"""The lines that tell of a failure. The first row that matches a line gives its kind."""

import re

# Each row is a kind, the plain words that are searched for in bulk, and the pattern itself.
_ROWS = [
    ("time_limit", ["DUE TO TIME"], r"CANCELLED AT .* DUE TO TIME LIMIT"),
    ("time_limit", ["job killed"], r"PBS: job killed: walltime"),
    ("preempted", ["DUE TO PREE"], r"CANCELLED AT .* DUE TO PREEMPTION"),
    (
        "node_failure",
        ["NODE FAILURE", "Node failure"],
        r"DUE TO NODE FAILURE|Node failure on (?P<host>[\w.-]+)",
    ),
    ("node_failure", ["DUE TO NODE"], r"DUE TO NODE (?P<host>[\w.-]+) FAILURE"),
    ("node_failure", ["UNCORRECTABLE"], r" ON (?P<host>[\w.-]+) UNCORRECTABLE MEMORY ERROR"),
    ("cancelled", ["CANCELLED AT"], r"\*\*\* (JOB|STEP) .* CANCELLED AT(?!.*TASK FAILURE)"),
    ("oom_kill", ["oom_kill", "oom-kill"], r"oom[-_]kill event|oom-kill:constraint"),
    (
        "oom_kill",
        ["memory limit", "Killed process"],
        r"[Ee]xceeded (job|step) memory limit|[Oo]ut of memory: Killed process",
    ),
    (
        "task_exit",
        ["srun: error"],
        r"srun: error: (?P<host>[\w.-]+): tasks? (?P<tasks>\d[\d,-]*): (?P<how>.*)",
    ),
    (
        "xid",
        ["NVRM: "],
        r"NVRM: (Xid \(.*?\): (48|64|74|79|95|119|120|140)\b|.*fallen off the bus)",
    ),
    ("xid", ["amdgpu"], r"amdgpu.*(uncorrectable hardware error|device lost from bus)"),
    (
        "hardware",
        ["ncorrectable", "HW Exception", "off the bus", "GPU is lost"],
        r"[Uu]ncorrectable (ECC|NVLink) error|ECC\w*Uncorrectable|HW Exception by GPU"
        r"|GPU has fallen off the bus|GPU is lost",
    ),
    (
        "gpu_out_of_memory",
        ["out of memory", "OutOfMemory", "OUT_OF_RESOURCES", "ALLOC_FAILED"],
        r"(CUDA|HIP|XPU)( error:)? out of memory|torch\.(cuda\.)?OutOfMemoryError"
        r"|(Cuda|HIP) failure.*out of memory|(hip|cuda)ErrorOutOfMemory"
        r"|HSA_STATUS_ERROR_OUT_OF_RESOURCES|(CU|HIP)BLAS_STATUS_ALLOC_FAILED",
    ),
    (
        "host_out_of_memory",
        ["allocate memory", "bad_alloc"],
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
        r"|\[Errno 12\] Cannot allocate memory|^[\w.]*(?<!OutOf)MemoryError\b",
    ),
    ("worker_killed", ["by signal"], r"DataLoader worker .* killed by signal: Killed"),
    (
        "received_size",
        ["op.nbytes"],
        r"op\.preamble\.length <= op\.nbytes\. (?P<got>\d+) vs (?P<room>\d+)",
    ),
    (
        "fingerprint",
        ["mismatch between"],
        r"mismatch between collectives on ranks\. Rank \d+ is running collective: "
        r"\w+\((SequenceNumber=\d+, ?)?(?P<call>.*?)\), but Rank",
    ),
    (
        "other_model",
        ["expects same model", "appears not to match"],
        r"Error: (?P<error>DDP expects same model.*|params\[\d+\] .* appears not to match.*)",
    ),
    ("stuck_watchdog", ["watchdog got stuck"], r"watchdog got stuck for \d+ seconds"),
    (
        "timeout",
        ["operation timeout"],
        r"Watchdog caught collective operation timeout: WorkNCCL\((SeqNum=(?P<seq>\d{1,18}), )?"
        r"OpType=(?P<op>\w+)(, NumelIn=(?P<size>\d+))?",
    ),
    (
        "status",
        ["ast enqueued"],
        r"[Ll]ast enqueued (NCCL )?work: (?P<enqueued>-?\d{1,18}), "
        r"last completed (NCCL )?work: (?P<completed>-?\d{1,18})",
    ),
    (
        "absent",
        ["monitoredBarrier"],
        r"Ranks? (?P<ranks>\d[\d, ]*) failed to pass monitoredBarrier",
    ),
    (
        "timeout",
        ["Timed out", "timeout after"],
        r"Timed out waiting \d+ms for|Timed out after \d+ seconds waiting for clients"
        r"|wait timeout after \d+ms|Timed out initializing process group"
        r"|ncclUniqueId .* got error: (Socket )?Timeout",
    ),
    (
        "network",
        ["NET/", "ibv_"],
        r"NET/IB ?: Got (completion|async (error )?event ?: (port error|.*fatal))"
        r"|NET/OFI.*completed with error|Call to ibv_(modify_qp|poll_cq|post_\w+) failed",
    ),
    (
        "unreachable",
        ["No route to", "is unreachable", "client socket has", "no socket interface"],
        r"(Error|NCCL WARN).*(No route to host|Network is unreachable)"
        r"|client socket has timed out after|Bootstrap ?: no socket interface found"
        r"|Call to ibv_\w+ failed|socket\w*: [Cc]onnect.*(No route to host|Connection timed out)",
    ),
    ("gpu_fault", ["access fault"], r"Memory access fault by GPU"),
    ("gpu_fault", ["aborting with error"], r"aborting with error ?: (?P<error>HSA_STATUS_.*)"),
    ("gpu_fault", ["device-side assert trig"], r"(CUDA|HIP) error: device-side assert triggered"),
    ("fatal_signal", ["Fatal Python"], r"Fatal Python error: (?P<signal>.*)"),
    (
        "echo",
        ["Connection closed", "Connection reset", "remote process exited", "was aborted"],
        r"Connection (closed|reset) by|remote process exited|ncclRemoteError"
        r"|NCCL communicator was aborted",
    ),
    ("abort", ["Duplicate GPU"], r"(?P<error>Duplicate GPU detected.*)"),
    ("abort", ["what():"], r"^\s*what\(\): +(?P<error>.*)"),
    ("abort", ["with exception"], r"watchdog thread terminated with exception: (?P<error>.*)"),
    (
        "spawned_exit",
        ["terminated with"],
        r"process (?P<rank>\d{1,6}) terminated with "
        r"(signal (?P<signal>\w+)|exit code (?P<code>\d+))",
    ),
    (
        "spawned_exit",
        [],
        r"\[rank: (?P<rank>\d{1,6})\] Child process with PID \d+ terminated with code "
        r"(?P<code>-?\d+)",
    ),
    ("spawned_error", [], r"^-- Process (?P<rank>\d{1,6}) terminated with the following error"),
    (
        "mpi_exit",
        ["exited on signal"],
        r"process rank (?P<rank>\d{1,6}) with PID \d+ on node (?P<host>\S+) exited on signal "
        r"(?P<number>\d{1,2})",
    ),
    (
        "mpi_exit",
        ["died from signal", "exited with code"],
        r"^((?P<host>[\w.-]+): )?rank (?P<rank>\d{1,6}) "
        r"(died from signal (?P<number>\d{1,2})|exited with code (?P<code>\d+))",
    ),
    ("killed", [" Killed"], r"line \d+: +\d+ Killed\b"),
    # DeepSpeed prints the command of its last rank, whichever rank died.
    ("killed", [], r"sigkill_handler\].* exits with return code = -9\b"),
    ("launcher", ["sigkill_handler"], r"sigkill_handler\].* exits with return code"),
    ("closing", [], r"sigkill_handler\] Killing subprocess (?P<pid>\d+)"),
    ("closing", ["closing signal"], r"Sending process (?P<pid>\d+) closing signal"),
    ("torchrun", ["ChildFailedError", "death signal", "(exitcode:"], r"distributed.elastic"),
    (
        "world_size",
        ["orld size", "orld_size", "WORLD_SIZE"],
        r"(?i:(?<![a-z_-])(?<!local )(?<!parallel )world[ _]size)"
        r"['\"]? ?[ :=] ?(?P<size>\d{1,6})\b",
    ),
    ("world_size", [" nranks "], r"NCCL INFO .* nranks (?P<size>\d{1,6})\b"),
    ("world_size", ["MEMBER: "], r"GLOBAL_RANK: \d+, MEMBER: \d+/(?P<size>\d{1,6})\b"),
]
PATTERNS = [(kind, re.compile(pattern)) for kind, _, pattern in _ROWS]
KEYWORDS = [
    *(word for _, words, _ in _ROWS for word in words),
    "Traceback (most",
    '  File "',
    "Exception ignored",
    "Exception in thread",
    "Logging error",
    "host      :",
    "of the failed collective",
]

# What a rank raises because another died or a launcher stopped it.
ECHO = re.compile(
    r"Broken ?[Pp]ipe|SignalException|KeyboardInterrupt|SIGTERM|signal: Terminated"
    r"|Dist(Network|Store)Error(?!.*(EADDRINUSE|already in use))|Rendezvous\w+Error"
    r"|DistBackendError|NCCL error|Socket (Timeout|closed)|Application timeout caused pair closure"
    r"|Gloo connectFullMesh failed|gloo/transport/"
)
# What a launcher raises to pass on its children's failure.
LAUNCHER = re.compile(
    r"ChildFailedError|Process(Raised|Exited)Exception|SignalException"
    r"|CalledProcessError: Command '\[?'?\S*(python|torchrun|deepspeed)"
)
# The program prints these tracebacks and goes on.
HARMLESS = re.compile(r"Exception ignored|^Exception in thread|^--- Logging error")
PROGRESS = re.compile(r"(?i)loss\w*['\"]?[ :=]+\d|\d ?(it/s|s/it)|^\W*(step|iter\w*|epoch)\W+\d")
PROGRESS_WORDS = ("oss", "it/s", "s/it", "tep", "poch", "ter ", "teration")
TRAINING_ENDED = re.compile(
    r"(?i)training (is |has )?(finished|completed?|done|ended)|(finished|done|completed) training"
    r"|Trainer\.fit` stopped|train_runtime|after training is done|exits successfully"
)
CLEAN_EXIT = re.compile(
    r"(?im)destroy_process_group\(\) was not called|(completed|finished) successfully"
    r"|^\W*(all )?(done|finished)\W*$"
)
