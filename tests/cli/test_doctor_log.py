"""Test `doctor --log`. The logs are model-written, in the formats that torch, DeepSpeed and the launchers print."""

import json
import subprocess
import sys
import tracemalloc

import pytest

from dscompat.cli.doctor import command, log_analysis, summary
from dscompat.shims.faults import table
from dscompat.shims.faults.error_patterns import DIAGNOSTIC_ONLY_FAULTS, ERROR_PATTERNS, RUN_REMEDY

WARNING_LINES = ["Invalidate trace cache @ step 10: expected module 11, but got module 19"]
STEP_LINES = [f"{{'loss': 0.6{step}, 'grad_norm': 1.5, 'epoch': 0.{step}}}" for step in range(5)]
LAUNCHER_LINES = [
    "W0105 10:00:01.000 7 elastic/multiprocessing/api.py:900] Sending process 8 closing signal SIGTERM",
    "E0105 10:00:02.000 7 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: 1) local_rank: 1",
    "Traceback (most recent call last):",
    '  File "/env/torch/distributed/launcher/api.py", line 270, in launch_agent',
    "    raise ChildFailedError(",
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
    "  exitcode  : 1 (pid: 9)",
]
PEER_DISCONNECT = "RuntimeError: [/gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]:4242"
WATCHDOG_TIMEOUT = (
    "[rank0]:[E105 10:30:00.1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=88, OpType={}, NumelIn=64, NumelOut=128, Timeout(ms)=600000) ran for 600021 milliseconds"
)
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def format_parameter_summary(status, active_modules):
    return f"{{'id': 3, 'status': '{status}', 'numel': 0, 'ds_numel': 81, 'active_sub_modules': {active_modules}}}"


def format_traceback(error, rank=None, file="train.py", function="main", source="work()"):
    lines = ["Traceback (most recent call last):", f'  File "/env/{file}", line 7, in {function}', f"    {source}"]
    return [f"{'' if rank is None else f'[rank{rank}]: '}{line}" for line in (*lines, *error.split("\n"))]


@pytest.fixture
def run_doctor(tmp_path, capsys):
    def run_command(lines, *flags):
        (tmp_path / "log").write_text("\n".join(lines) + "\n", "utf-8")
        assert command.main(["--log", str(tmp_path / "log"), *flags]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if flags else output

    return run_command


def test_root_cause_of_interleaved_ranks_is_reported_first(run_doctor):
    error = "\x1b[1;31mAttributeError\x1b[0m: 'Wrapper' object has no attribute 'ds_grads_remaining'"
    interleaved = [
        line for lines in zip(*(format_traceback(error, rank) for rank in range(1, 8)), strict=True) for line in lines
    ]
    lines = [*WARNING_LINES, *STEP_LINES, *format_traceback(PEER_DISCONNECT, 0), *interleaved, *LAUNCHER_LINES]
    output = run_doctor(lines)
    assert output.splitlines()[:2] == [
        "Fatal error (line 32, on 7 ranks): AttributeError: 'Wrapper' object has no attribute 'ds_grads_remaining'",
        '  Raised at: File "/env/train.py", line 7, in main',
    ]
    assert (output.count("ds_grads_remaining"), "Connection closed" in output) == (1, False)
    findings = [(finding["id"], finding["line"], finding["fatal"]) for finding in run_doctor(lines, "--json")["log"]]
    assert findings == [("wrapper-borrows-state", 32, True), ("trace-broken", 1, False)]


def test_unknown_error_precedes_known_warning(run_doctor):
    output = run_doctor([*WARNING_LINES, *format_traceback(OUT_OF_MEMORY, 1), *LAUNCHER_LINES])
    assert output.startswith(f"Fatal error (line 5, rank 1): {OUT_OF_MEMORY}\n")
    assert output.index("does not know this error") < output.index("trace-broken (a warning")


HANDLED_ERROR = format_traceback("ImportError: libaio is missing")
FATAL_ERROR_CASES = {
    "after a survived error": ([*HANDLED_ERROR, *format_traceback(OUT_OF_MEMORY)], OUT_OF_MEMORY),
    "on a rank, after a survived error": ([*HANDLED_ERROR, *format_traceback(OUT_OF_MEMORY, 1)], OUT_OF_MEMORY),
    "in the second run of a log": (
        [*format_traceback("KeyError: 'a'", 0), *STEP_LINES, *format_traceback(OUT_OF_MEMORY, 1)],
        OUT_OF_MEMORY,
    ),
    "before a buffer is flushed": (
        [*format_traceback(OUT_OF_MEMORY, 0), *STEP_LINES, *format_traceback(PEER_DISCONNECT, 1)],
        OUT_OF_MEMORY,
    ),
    "before the watchdog": ([*format_traceback(OUT_OF_MEMORY, 1), WATCHDOG_TIMEOUT.format("ALLREDUCE")], OUT_OF_MEMORY),
    "before another rank's own": (
        [*format_traceback(OUT_OF_MEMORY, 1), *format_traceback("KeyError: 'a'", 0)],
        OUT_OF_MEMORY,
    ),
    "before a destructor's": (
        [
            *format_traceback(OUT_OF_MEMORY),
            "Exception ignored in: <function __del__>",
            *format_traceback("AttributeError: gone"),
        ],
        OUT_OF_MEMORY,
    ),
    "behind other prefixes": (
        [f"2026-01-05 10:00 gpu-3: {line}" for line in format_traceback(OUT_OF_MEMORY)],
        OUT_OF_MEMORY,
    ),
    "behind a progress bar": ([f" 1%| | 1/90 [00:01, 2.0it/s]\r 2%| | 2/90 [00:01]{OUT_OF_MEMORY}"], OUT_OF_MEMORY),
    "of any class": (
        [*format_traceback("rewards.ServerBusy: try later", 1), *LAUNCHER_LINES],
        "rewards.ServerBusy: try later",
    ),
    "with no message": ([*format_traceback("AssertionError", 1), *LAUNCHER_LINES], "AssertionError"),
    "a kill": (
        [
            *HANDLED_ERROR,
            *STEP_LINES,
            *format_traceback(PEER_DISCONNECT, 0),
            "[ERROR] ['train.py'] exits with return code = -9",
        ],
        "[ERROR] ['train.py'] exits with return code = -9",
    ),
    "only an echo": ([*WARNING_LINES, *format_traceback(PEER_DISCONNECT, 0), *LAUNCHER_LINES], PEER_DISCONNECT),
}


@pytest.mark.parametrize("name", FATAL_ERROR_CASES)
def test_fatal_error_is_the_root_cause(name, run_doctor):
    lines, expected = FATAL_ERROR_CASES[name]
    assert run_doctor(lines, "--json")["fatal_error"]["text"] == expected


def test_successful_run_has_no_fatal_error(run_doctor):
    non_fatal_lines = [
        "env/io.py:13: UserWarning: Failed to load an extension: ImportError: no libjpeg",
        "[2026-01-05 10:00:00] [WARNING] ConnectionError: the hub did not answer, retrying",
        "    except ValueError:",
        '{"text": "TypeError: is what the program printed"}',
        "score.weight | MISSING |",
    ]
    assert (
        run_doctor([*non_fatal_lines, *STEP_LINES]) == "The log shows no fatal error, and no known failure pattern.\n"
    )
    assert run_doctor([*WARNING_LINES, *STEP_LINES]).startswith("The log shows no fatal error.\n")


def test_dscompat_error_and_empty_log_are_reported(run_doctor, tmp_path):
    error_line = "dscompat: error: rows.jsonl, line 3: 'rejected' is missing."
    assert run_doctor([error_line, *LAUNCHER_LINES]) == f"Fatal error (line 1): {error_line}\n"
    (tmp_path / "empty").touch()
    assert summary.build_verdict(log_analysis.analyze_log(str(tmp_path / "empty"))) == ["The log is empty."]


def test_missing_weights_are_reported_as_incorrect_training(run_doctor):
    output = run_doctor(
        [*WARNING_LINES, "model.layers.{0...7}.mlp.up_proj.weight | \x1b[31mMISSING\x1b[0m |", *STEP_LINES]
    )
    assert output.startswith(
        "The log shows no fatal error, but the run may have trained incorrectly.\n\nLine 2: weights-miss"
    )


LOAD_ERROR = (
    "RuntimeError: Error(s) in loading state_dict for PeftModel:\n\tsize mismatch for {}: copying a param with "
)
LOAD_ERROR += "shape torch.Size([0]) from checkpoint, the shape in current model is torch.Size([35, 16])."
PATTERN_CASES = [
    (
        "gather-in-flight",
        format_traceback(
            f"AssertionError: {format_parameter_summary('INFLIGHT', {4})} Cannot partition a param in flight"
        ),
    ),
    (
        "gather-mid-update",
        format_traceback(f"AssertionError: {format_parameter_summary('AVAILABLE', {4})}", function="free_param"),
    ),
    (
        "evaluation-before-backward",
        format_traceback(f"AssertionError: {format_parameter_summary('INFLIGHT', {4})}", function="fetch_sub_module"),
    ),
    (
        "in-flight-params",
        format_traceback(f"RuntimeError: still have inflight params [{format_parameter_summary('AVAILABLE', {4})}]"),
    ),
    ("two-forwards-plain-backward", format_traceback("KeyError: 0", 1, file="deepspeed/runtime/zero/stage_1_and_2.py")),
    ("", format_traceback("KeyError: 0", 1)),
    (
        "",
        [*format_traceback("", 0, file="deepspeed/runtime/zero/stage_1_and_2.py"), *format_traceback("KeyError: 0", 1)],
    ),
    (
        "reduced-twice two-forwards-released",
        format_traceback("AssertionError", 1, source="assert len(set(p.ds_id for p in b))"),
    ),
    (
        "frozen-weight-trained-bias",
        format_traceback("UnboundLocalError: local variable 'dim' referenced before assignment"),
    ),
    (
        "frozen-weight-trained-bias",
        format_traceback("UnboundLocalError: cannot access local variable 'dim' where it is not"),
    ),
    ("weight-read-outside", format_traceback("RuntimeError: size mismatch, got input (10), mat (10x9), vec (0)")),
    ("", format_traceback("RuntimeError: size mismatch, got input (10), mat (10x9), vec (8)")),
    (
        "saved-while-sharded adapter-saved-empty",
        format_traceback(LOAD_ERROR.format("lm_head.modules_to_save.default.weight"), 0),
    ),
    ("saved-while-sharded", format_traceback(LOAD_ERROR.format("q_proj.lora_A.default.weight"), 0)),
    (
        "uneven-experts ranks-diverged",
        format_traceback("RuntimeError: Detected a disagreement on list length between rank0 and"),
    ),
    ("uneven-experts ranks-diverged", ["  what():  [enforce fail] op.preamble.length <= op.nbytes. 8 vs 4"]),
    ("uneven-experts ranks-diverged", [WATCHDOG_TIMEOUT.format("_ALLGATHER_BASE")]),
    (
        "uneven-experts generate-ends-apart ranks-diverged",
        format_traceback("RuntimeError: disagreement between rank0 and rank1", 1, function="generate"),
    ),
    ("ranks-diverged", [WATCHDOG_TIMEOUT.format("ALLREDUCE")]),
    ("cpu-compiles-at-start", format_traceback("KeyboardInterrupt", function="build_shm_op")),
    ("", ["Loading extension module deepspeed_shm_comm...", *format_traceback(OUT_OF_MEMORY)]),
    (
        "recomputed-shards",
        [
            *format_traceback(
                "CheckpointError: Recomputed values for the following tensors have different metadata", 1
            ),
            "[rank1]: The above exception was the direct cause of the following exception:",
            *format_traceback("RuntimeError: the step failed", 1),
        ],
    ),
]


@pytest.mark.parametrize(("ids", "lines"), PATTERN_CASES, ids=[ids or "unknown" for ids, _ in PATTERN_CASES])
def test_similar_errors_match_distinct_patterns(ids, lines, run_doctor):
    assert run_doctor([*WARNING_LINES, *lines, *LAUNCHER_LINES], "--json")["fatal_error"]["ids"] == ids.split()


def test_active_repair_is_not_suggested(run_doctor):
    crash = format_traceback("RuntimeError: still have inflight params []")
    assert RUN_REMEDY in run_doctor(crash)
    output = run_doctor(["dscompat: repairing 2 faults of DeepSpeed 0.14.5: hooks-renamed, in-flight-params", *crash])
    assert RUN_REMEDY not in output
    assert "already on" in output


def test_every_pattern_has_a_remedy_and_only_repaired_faults_suggest_repairs():
    repaired = {fault.id for fault in table.FAULTS if fault.repaired} - DIAGNOSTIC_ONLY_FAULTS
    suggesting_repairs = {pattern.id for pattern in ERROR_PATTERNS if RUN_REMEDY in pattern.remedy}
    assert suggesting_repairs
    assert suggesting_repairs <= repaired
    assert [pattern.id for pattern in ERROR_PATTERNS if pattern.id not in repaired and not pattern.advice] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_pattern_text_matches_after_a_prefix(encoding, tmp_path):
    for pattern in ERROR_PATTERNS:
        for text in pattern.texts:
            context = pattern.required_context.get(text, [""])[0]
            (tmp_path / "log").write_text(f"start\r\n[rank3]: \x1b[31m{context} {text}\x1b[0m\r\n", encoding)
            assert (2, pattern.id) in [
                (finding["line"], finding["id"]) for finding in log_analysis.find_log_matches(str(tmp_path / "log"))
            ]


def test_long_line_is_scanned_in_bounded_memory(tmp_path):
    with open(tmp_path / "log", "wb") as file:
        file.seek(64 * 2**20 - 10)  # the text spans two read chunks
        file.write(b"still have inflight params\xff")
    tracemalloc.start()
    findings = log_analysis.find_log_matches(str(tmp_path / "log"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [finding["id"] for finding in findings] == ["in-flight-params"]
    assert peak < 10 * 2**20


@pytest.mark.ranks
def test_log_is_read_from_stdin_and_missing_file_is_reported():
    def run_command(name):
        arguments = [sys.executable, "-m", "dscompat", "doctor", "--log", name]
        return subprocess.run(arguments, input="E: still have inflight params", capture_output=True, text=True)

    assert RUN_REMEDY in run_command("-").stdout
    result = run_command("no.log")
    assert result.returncode == 1
    assert result.stderr == "dscompat: error: no.log cannot be read: No such file or directory.\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("AssertionError: Padding_idx must be within num_embeddings", "sharded-without-engine"),
        ("RuntimeError: Error building extension 'cpu_adam'", "cpu-adam-not-built"),
        ("[Rank 1] ProcessGroupNCCL's watchdog got stuck for 600 seconds without making progress", "ranks-diverged"),
        ("dscompat: rank 0 has waited 60 s for weights from the other ranks. At ZeRO stage 3", "ranks-diverged"),
    ],
)
def test_known_message_matches_its_pattern(line, expected, tmp_path):
    (tmp_path / "log").write_text(f"{line}\n")
    assert [finding["id"] for finding in log_analysis.find_log_matches(str(tmp_path / "log"))] == [expected]
