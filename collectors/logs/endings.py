"""How a log says that its run failed, was told to stop, or came to its end."""

import re

from collectors.host.masking import mask
from collectors.logs.reading import Fault, FaultKind, Recovery

_MOST_TEXT_CHARS = 300
_MOST_BUFFERED_LINES = 1000
# Texts are matched in lower case.
_FAULTS: dict[FaultKind, re.Pattern[str]] = {
    "cuda_oom": re.compile(
        r"(?:cuda|hip)(?: error:)? out of memory|cuda_error_out_of_memory|torch\.outofmemoryerror"
        r"|resource_exhausted: out of memory|oom when allocating|cublas_status_alloc_failed"
        r"|cuda failure (?:2 )?'out of memory"
    ),
    "nccl": re.compile(
        r"watchdog caught collective|nccl error|nccl(?:system|internal|remote|unhandledcuda)error"
        r"|nccl communicator was aborted|distbackenderror: "
        r"|nccl watchdog thread terminated(?!.{0,40}cuda)"
        r"|processgroupnccl's watchdog got stuck"
    ),
    "cuda_error": re.compile(
        r"cuda error: |device-side assert triggered|cudnn error: |cudnn_status_execution_failed"
        r"|cuda_error_(?:illegal|launch|ecc)"
    ),
    "host_oom": re.compile(
        r"detected \d{1,9} oom[_-]kill|is killed by signal: killed|exceeded job memory limit"
        r"|task \d{1,9}: out of memory|defaultcpuallocator: (?:can't allocate|not enough)"
        r"|(?<!outof)(?<!cuda)memoryerror(?::|$)|error: \[errno 12\]|std::bad_alloc"
    ),
    "time_limit": re.compile(r"due to time limit|job killed: walltime|term_runlimit"),
    "disk_full": re.compile(
        r"no space left on device|disk quota exceeded|pytorchstreamwriter failed writing"
        r"|inline_container\.cc.{0,20}unexpected pos"
    ),
    "traceback": re.compile(r"segmentation fault|fatal python error|bus error|  what\(\):"),
}
_CLUE = re.compile(
    r"error|memory|oom|watchdog|nccl|assert|limit|space|quota|failed|fault|alloc|kill|what\(|pos "
    r"|traceback|exception|interrupt|cancel|sig|jit|preempt|train|stop|complete|finish|done"
)
_SURVIVED = re.compile(
    r"warning|\bwarn\b|not a failure|falling back|retrying|skipping|trying (?:again|batch)"
    r"|\bif you\b|to avoid|\[w\d|: w |^w\d{4} "
)
_SOURCE_CODE = re.compile(r"\s{2,}(?:raise|if|elif|except|return|print|assert|file)\b|[│|] ")
_INTERRUPTED = re.compile(
    r"keyboardinterrupt|\*\*\* (?:job|step) .{0,100}cancelled at|signalexception: "
    r"|(?:received|caught|got) (?:a |signal:? )?(?:sigterm|sigint|sigusr\d)"
    r"|sig(?:term|int) received"
    r"|received (?:signal:? )?(?:15|2)\b ?(?:$|death|[,.(])|received signals\.sig"
    r"|(?:starting|immediate) jit checkpoint|jit checkpoint (?:saved|requested)"
    r"|exiting program after receiving sigterm"
)
_CLOSING = re.compile(
    r"training (?:is |has |was )?(?:complete|finished|done|ended)d?\b(?! (?:for|on) epoch)"
    r"|(?:finished|done|completed|end of) training\b(?! (?:for |of )?(?:epoch|step|iter))"
    r"|trainer\.fit` stopped: `max_|epochs completed in|'train_runtime'"
    r"|early stopping(?: triggered| at |[.!]*$)|stopping early|signaling trainer to stop"
)
_ONLY_PLANNED = re.compile(r"\b(?:will|would|when|once|until|if|unless|before)\b[^.,;:|!]*$")
_EARLY = re.compile(r"early stopping(?: at |[.!]*)|stopping early")
_SETTING_UP = re.compile(r"\b(?:using|uses?|with|without|no|not|up|(?:en|dis)abl\w{1,3}) $")
_WORD_END = re.compile(r"[a-z](?<!info)(?<!model) $")
_ONE_EPOCH = re.compile(r"epoch [\d/]{1,12}\W{1,3}training ")
_PREFIX = re.compile(r"(?:\[\w{1,20}\]: ?| {0,3}\d{1,5}: |\(\w{1,40} pid=[^)]{1,40}\) ){0,3}")
_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,10}_?[A-Z]\w{0,80}(?:: |:?$)")
_BARE_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,10}[A-Z]\w{1,60}Error: (?!nan)[A-Za-z\[]")
_EXCEPTION_AFTER_PREFIX = re.compile(
    r"(?<=[\]:|Z\d-] )(?:\w{1,60}\.){0,10}(?:[A-Z]\w{0,60})?(?:Error|Exception): "
)
_NOT_THE_EXCEPTION = re.compile(r"(?:INFO|DEBUG|WARNING|ERROR|Warning|Epoch|Step|Traceback)\b")
# Launchers and wrappers only say that something else went wrong.
_NEVER_THE_CAUSE = re.compile(
    r"ChildFailedError|SignalException|KeyboardInterrupt|SystemExit|ProcessExitedException"
    r"|ProcessRaisedException|CalledProcessError: .{0,60}python|killed by signal: Terminated"
)


class Endings:
    """Holds only plain values, so a shallow copy is independent."""

    def __init__(self) -> None:
        self.error: Fault | None = None
        self.interrupted = False
        self.closed = False  # the log has said that training is over
        self.recovery: Recovery | None = None
        self._recoveries = self._moves_since_recovery = 0
        self._in_traceback = False
        self._ignored_traceback = False
        self._chained = False
        self._bar_moves = 0

    @property
    def cut_traceback(self) -> Fault | None:
        """For a log that ends before its traceback does."""
        if self._in_traceback and not (self._ignored_traceback or self.interrupted):
            return Fault("traceback", "Traceback (most recent call last):")
        return None

    def progressed(self, *, by_bar: bool) -> None:
        # A bar is drawn once more as its program exits, often a few steps further on.
        self._bar_moves += 1
        self._moves_since_recovery += 1
        if self._moves_since_recovery > _MOST_BUFFERED_LINES:
            self.recovery = None
        if not by_bar or self._bar_moves > 1:
            if self.error or self.interrupted:
                self._recoveries, self._moves_since_recovery = self._recoveries + 1, 0
                self.recovery = Recovery(self._recoveries, self.error, self.interrupted)
            self.error, self.interrupted, self.closed = None, False, False
            self._in_traceback = self._ignored_traceback = False

    def take(self, line: str, *, trained: bool) -> None:
        """`trained`: the log has shown progress."""
        prefix = _PREFIX.match(line)
        line = line[prefix.end() if prefix else 0 :].rstrip()
        lower = line.lower()
        # A syntax error comes with no traceback.
        if (self._in_traceback or _BARE_EXCEPTION.match(line)) and (exception := _exception(line)):
            self._take_exception(exception)
        elif not _CLUE.search(lower) or (self._in_traceback and _SOURCE_CODE.match(lower)):
            return
        elif "traceback (most recent call last)" in lower:
            self._in_traceback, self._bar_moves = True, 0
        elif "exception ignored " in lower or "--- logging error ---" in lower:
            self._ignored_traceback = True
        elif "above exception" in lower:
            self._chained = True
        elif (kind := _kind(lower)) and not _SURVIVED.search(lower):
            # Slurm's word on memory explains the vaguer error that came just before it.
            self._report(kind, line, refines="oom_kill" in lower or "oom-kill" in lower)
        elif _INTERRUPTED.search(lower) and "traceback :" not in lower:
            self.interrupted, self._bar_moves = True, 0
        elif not self.interrupted and _closes(lower, trained):
            self.closed, self._bar_moves = True, 0

    def _take_exception(self, text: str) -> None:
        ignored, chained = self._ignored_traceback, self._chained
        self._in_traceback = self._ignored_traceback = self._chained = False
        if "KeyboardInterrupt" in text or "SignalException" in text:
            self.interrupted, self._bar_moves = True, 0
            if chained:
                self.error = None
        elif not ignored and not _NEVER_THE_CAUSE.search(text):
            self._report(_kind(text.lower()) or "traceback", text, refines=chained)

    def _report(self, kind: FaultKind, line: str, *, refines: bool) -> None:
        if self.interrupted and kind in ("traceback", "nccl"):
            return  # what stopping does to workers and other ranks
        if self.error is None or (refines and self.error.kind == "traceback"):
            # Errors are often printed onto the end of a bar.
            text = re.split(r"(?:it/s|s/it)[^\]]{0,200}\]", line)[-1].strip() or line.strip()
            self.error, self._bar_moves = Fault(kind, mask(text)[:_MOST_TEXT_CHARS]), 0


def _closes(lower: str, trained: bool) -> bool:
    if not (words := _CLOSING.search(lower)) or _ONE_EPOCH.search(lower):
        return False
    before = lower[: words.start()][-100:]
    if _ONLY_PLANNED.search(before) or (_EARLY.match(words[0]) and _SETTING_UP.search(before)):
        return False
    # Ahead of any step, they may name a setting, or the training of a tokenizer.
    vague = _EARLY.fullmatch(words[0]) or (
        words[0].startswith("training") and _WORD_END.search(before)
    )
    return trained or not vague


def _kind(lower: str) -> FaultKind | None:
    return next((kind for kind, texts in _FAULTS.items() if texts.search(lower)), None)


def _exception(line: str) -> str | None:
    """The line that ends a traceback, from the exception's name on."""
    if _EXCEPTION.match(line) and not _NOT_THE_EXCEPTION.match(line):
        return line
    match = None if line.startswith(("  ", "│")) else _EXCEPTION_AFTER_PREFIX.search(line, 0, 300)
    return line[match.start() :] if match else None
