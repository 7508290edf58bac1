"""Detects in a log that its run failed, was signalled to stop, or finished."""

import re
from dataclasses import replace

from collectors.host.masking import mask
from collectors.logs.messages import MAX_TEXT_CHARS, after_bar, is_complaint, message_in
from collectors.logs.reading import Fault, FaultKind, Recovery, Stop, StopCause
from collectors.logs.stops import explains, is_side_effect, stop_cause

_KEPT_MESSAGES = 6
_MAX_MOVES_AFTER_LIMIT = 200  # reports of progress between a time limit's SIGTERM and its SIGKILL
_MAX_BUFFERED_LINES = 1000  # more lines than one flush of a buffered stdout brings
# Each kind of error, by its message. Lines are matched in lower case, and the first kind wins.
_FAULTS: dict[FaultKind, re.Pattern[str]] = {
    # `torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.64 GiB`
    "cuda_oom": re.compile(
        r"(?:cuda|hip)(?: error:)? out of memory|cuda_error_out_of_memory|torch\.outofmemoryerror"
        r"|resource_exhausted: out of memory|oom when allocating|cublas_status_alloc_failed"
        r"|cuda failure (?:2 )?'out of memory"
    ),
    # `Watchdog caught collective operation timeout`
    "nccl": re.compile(
        r"watchdog caught collective|nccl error|nccl(?:system|internal|remote|unhandledcuda)error"
        r"|nccl communicator was aborted|distbackenderror: "
        r"|nccl watchdog thread terminated(?!.{0,40}cuda)"
        r"|processgroupnccl's watchdog got stuck"
    ),
    # `CUDA error: device-side assert triggered`
    "cuda_error": re.compile(
        r"cuda error: |device-side assert triggered|cudnn error: |cudnn_status_execution_failed"
        r"|cuda_error_(?:illegal|launch|ecc)"
    ),
    # `slurmstepd: error: Detected 1 oom_kill event in StepId=581377.batch`
    "host_oom": re.compile(
        r"detected \d{1,9} oom[_-]kill|is killed by signal: killed|exceeded job memory limit"
        r"|task \d{1,9}: out of memory|defaultcpuallocator: (?:can't allocate|not enough)"
        r"|(?<!outof)(?<!cuda)memoryerror(?::|$)|error: \[errno 12\]|std::bad_alloc|can't alloc$"
    ),
    # `OSError: [Errno 122] Disk quota exceeded`, or torch.save's `unexpected pos 704 vs 598`
    "disk_full": re.compile(
        r"no space left on device|disk quota exceeded|pytorchstreamwriter failed writing"
        r"|inline_container\.cc.{0,20}unexpected pos"
    ),
    # Crashes in native code: `Segmentation fault (core dumped)`
    "traceback": re.compile(
        r"segmentation fault|fatal python error|bus error|  what\(\):"
        r"|^error in call to target '"  # Hydra prints this without a traceback
    ),
}
# A fast first filter. `Endings.take` looks for an error's kind, a signal or an end only in
# exceptions and in lines that contain one of these words.
_KEYWORDS = re.compile(
    r"error|memory|oom|watchdog|nccl|assert|limit|space|quota|failed|fault|alloc|kill|what\(|pos "
    r"|traceback|exception|interrupt|cancel|sig|jit|preempt|train|stop|complete|finish|done"
    r"|requeue|received|final"
)
# The run carried on, or the line is advice: `WARNING CUDA out of memory, skipping batch`.
_SURVIVED = re.compile(
    r"warning|\bwarn\b|not a failure|falling back|retrying|skipping|trying (?:again|batch)"
    r"|\bif you\b|to avoid|\[w\d|: w |^w\d{4} "
)
# Source code that a traceback quotes: `    raise RuntimeError("CUDA out of memory")`.
_SOURCE_CODE = re.compile(r"\s{2,}(?:raise|if|elif|except|return|print|assert|file)\b|[│|] ")
# A later attempt has begun in the same log, as after a requeue.
_NEW_ATTEMPT = re.compile(
    r"\bresum(?:ing|ed)\b|\brestor(?:ing|ed) (?:st|fr|ch)|\bload\w+ .{0,20}ch"
)
# `Training complete`, `Finished Training`, `Early stopping`, or Hugging Face's final summary.
_CLOSING = re.compile(
    r"training (?:of experiment |process |and \w+ )?(?:is |has |was )?"
    r"(?:complete|finished|done|ended)d?\b(?! (?:for|on) epoch)"
    r"|(?:finish(?:ed|ing)?|done|completed|end of) training\b(?! (?:for |of )?(?:epoch|step|iter))"
    r"|fine-?tuning (?:complete|finished|done)d?\b(?! (?:for|on) epoch)"
    r"|reached (?:the )?max\w*[ _](?:number of )?(?:train\w*[ _])?(?:steps|epochs|iter).*training"
    r"|optimization (?:finished|done)[.!]|(?:finished|done)[.,!] (?:total elapsed|trained model)"
    # A closing time. A line with a loss or an epoch gives only the time so far.
    r"|^(?!.*(?:loss|epoch)).{0,100}total training time\b|^training time \d[\w ,]{0,12}:\d\d:\d\d$"
    r"|trainer\.fit` stopped: `max_|epochs completed in|'train_runtime'"
    r"|early stopping(?: triggered| at |[.!]*$)|stopping early|signaling trainer to stop"
)
# Words that may close anything, such as a save: `Done`, `INFO: Finished!`, `Saved the final model`.
_WEAK_CLOSING = re.compile(
    r"(?:^|[\]:|=*-] |info )(?:all )?(?:done|finished|completed?)\W*$|final (?:model|weights)"
)
# A task that the next `Done` will be about: `Saving the model`, `Resizing images...`.
_TASK = re.compile(r"\b(?:sav|load|evaluat|test|validat|writ|generat|comput)ing\b|\.\.\.$")
# This and the next four patterns rule out lookalikes of `_CLOSING`.
# The end is in the future: `You will get a mail when training is complete`.
_ONLY_PLANNED = re.compile(r"\b(?:will|would|when|once|until|if|unless|before)\b[^.,;:|!]*$")
_EARLY_STOPPING = re.compile(r"early stopping(?: at |[.!]*)|stopping early")
# Early stopping is only being configured: `Using early stopping.`
_SETTING_UP = re.compile(r"\b(?:using|uses?|with|without|no|not|up|(?:en|dis)abl\w{1,3}) $")
# A word before "training" may name something else: `Tokenizer training complete`.
_OTHER_SUBJECT = re.compile(r"[a-z](?<!info)(?<!model) $")
_ONE_EPOCH = re.compile(r"epoch [\d/]{1,12}\W{1,3}training ")  # `Epoch 1 training finished`
# Prefixes from torchrun (`[rank1]: `), srun (`0: `) and Ray (`(TaskRunner pid=811) `).
_PREFIX = re.compile(r"(?:\[\w{1,20}\]: ?| {0,3}\d{1,5}: |\(\w{1,40} pid=[^)]{1,40}\) ){0,3}")
# The last line of a traceback: `ValueError: bad`, `a.b.ChildFailedError:` or `StopIteration`.
_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,10}_?[A-Z]\w{0,80}(?:: |:?$)")
# An exception with no traceback: `SyntaxError: invalid syntax`, but not `MeanSquaredError: 0.04`.
_BARE_EXCEPTION = re.compile(r"(?:\w{1,60}\.){0,10}[A-Z]\w{1,60}Error: (?!nan)[A-Za-z\[]")
# An exception after a logger's prefix: `2026-01-01 10:00:00 | ValueError: bad`.
_EXCEPTION_AFTER_PREFIX = re.compile(
    r"(?<=[\]:|Z\d-] )(?:\w{1,60}\.){0,10}(?:[A-Z]\w{0,60})?(?:Error|Exception): "
)
# Other output that can appear inside a traceback and looks like its last line: `INFO: saved`.
_NOT_THE_EXCEPTION = re.compile(
    r"(?:INFO|DEBUG|WARNING|ERROR|Warning|Epoch|Step|Traceback)\b"
    r"|\w+: +(?:\d{1,3}%\||[\d.]{1,12} ?\w{1,12} \[\d\d:)"  # `Map:  40%|` or `Map: 80it [00:01`
)
# A name that is certainly an exception's, unlike the title of a bar or a logger's prefix.
_SURELY_EXCEPTION = re.compile(r"\w+\.|\w*(?:Error|Exception|Iteration)\b")
# Exceptions that only report a stop or another process's failure, as launchers and wrappers do.
_NEVER_THE_CAUSE = re.compile(
    r"ChildFailedError|SignalException|KeyboardInterrupt|SystemExit|ProcessExitedException"
    r"|ProcessRaisedException|CalledProcessError: .{0,60}python|killed by signal: Terminated"
)


# The patterns that tell one number from another, such as signal 2 from 15, need one of these.
_NUMBERED_CAUSE = re.compile(r"errno|received|signal|failure")


def is_routine(line: str, *, is_progress: bool) -> bool:
    """Return whether the line shows no error, stop, end or message, whatever its digits are."""
    line = _without_prefix(line)
    lower = line.lower()
    if _BARE_EXCEPTION.match(line) or message_in(line, is_progress=is_progress):
        return False
    if not _KEYWORDS.search(lower):
        return True
    if any(word in lower for word in ("traceback", "exception", "logging error", "exitcode")):
        return False
    patterns = (_NUMBERED_CAUSE, _CLOSING, _WEAK_CLOSING)
    return not (any(each.search(lower) for each in patterns) or _kind(lower) or stop_cause(lower))


def _without_prefix(line: str) -> str:
    prefix = _PREFIX.match(line)
    return line[prefix.end() if prefix else 0 :].rstrip()


class Endings:
    """The error, interruption or end that a log has shown since its last progress.

    It holds only immutable values, so a shallow copy is independent.
    """

    def __init__(self) -> None:
        self.error: Fault | None = None
        self.interrupted = False
        self.closed = False  # the log has announced that training is over
        self.weakly_closed = False  # it has said `Done` or the like, and never did so mid-training
        self._closes_routinely = False
        self._previous_line = ""
        self.recovery: Recovery | None = None
        self._recoveries = self._moves_since_recovery = 0
        self._in_traceback = False
        self._ignored_traceback = False  # Python carries on after this one: `Exception ignored in`
        self._chained = False  # after `During handling of the above exception`
        self._moves_since_ending = 0
        self.stop: Stop | None = None
        self.messages: tuple[str, ...] = ()
        self._moves_since_message = 0
        self._error_is_doubtful = False  # it had no traceback, or may not be an exception at all
        self._uncaught = False  # the current traceback starts in the interpreter's own code
        self._line_moved = False  # the line that `take` gets next has advanced training

    @property
    def cut_traceback(self) -> Fault | None:
        """The error to report if the log ends in the middle of a traceback, or else None."""
        if self._in_traceback and not (self._ignored_traceback or self.interrupted):
            return Fault("traceback", "Traceback (most recent call last):")
        return None

    def progressed(self, *, by_bar: bool) -> None:
        """Record that training advanced, which clears any error, interruption or end.

        A bar must move twice to clear them. It is drawn once more as its program exits, often a few
        steps further on. A time limit outlasts progress, since the run is only being given time to
        stop.
        """
        self._line_moved = True
        self._moves_since_ending += 1
        self._moves_since_recovery += 1
        if self._moves_since_recovery > _MAX_BUFFERED_LINES:
            self.recovery = None
        self._moves_since_message += 1
        if self._moves_since_message == 2:
            # Training went on, unless these are old steps from a buffer, so a complaint is kept.
            self.messages = tuple(filter(is_complaint, self.messages))[-1:]
        if self._is_past_time_limit and self._moves_since_ending <= _MAX_MOVES_AFTER_LIMIT:
            return
        if not by_bar or self._moves_since_ending > 1:
            if self.error or self.interrupted:
                self._recoveries, self._moves_since_recovery = self._recoveries + 1, 0
                self.recovery = Recovery(self._recoveries, self.error, self.interrupted)
            self.error, self.interrupted = None, False
            self._closes_routinely |= self.weakly_closed
            self.closed = self.weakly_closed = False
            self._in_traceback = self._ignored_traceback = False

    def note_new_attempt(self) -> None:
        """Record that the run has started again, so that an earlier stop is not its own."""
        self.stop = None

    @property
    def _is_past_time_limit(self) -> bool:
        return bool(self.stop and self.error and self.error.kind == "time_limit")

    def take(self, line: str, *, trained: bool) -> None:
        """Read one line. `trained` means that the log has shown progress."""
        previous, self._previous_line = self._previous_line, line
        line = _without_prefix(line)
        lower = line.lower()
        moved, self._line_moved = self._line_moved, False
        if not self._in_traceback and (message := message_in(line, is_progress=moved)):
            self.messages = (*self.messages[1 - _KEPT_MESSAGES :], message)
            self._moves_since_message = 0
        if self.stop and _NEW_ATTEMPT.search(lower):
            self.note_new_attempt()
        # A syntax error is printed without a `Traceback` line.
        if (self._in_traceback or _BARE_EXCEPTION.match(line)) and (exception := _exception(line)):
            self._take_exception(exception)
        elif self._in_traceback and lower.endswith("in _run_module_as_main"):
            self._uncaught = True
        elif not _KEYWORDS.search(lower) or (self._in_traceback and _SOURCE_CODE.match(lower)):
            return
        elif "traceback (most recent call last)" in lower:
            self._in_traceback, self._moves_since_ending = True, 0
        elif "exception ignored " in lower or "--- logging error ---" in lower:
            self._ignored_traceback = True
        elif "above exception" in lower:
            self._chained = True
        elif (kind := _kind(lower)) and not _SURVIVED.search(lower):
            # Slurm's out-of-memory report explains the vaguer error that came just before it.
            self._report(kind, line, refines="oom_kill" in lower or "oom-kill" in lower)
        elif cause := stop_cause(lower):
            self._note_stop(cause, line)
        elif "failed (exitcode: " in lower and self.stop and self.stop.cause == "signal":
            # torchrun signalled the other ranks itself, because one had failed.
            self.stop, self.interrupted = None, False
        elif not self.interrupted and _announces_end(lower, trained):
            self.closed, self._moves_since_ending = True, 0
        elif trained and not (self.interrupted or self._closes_routinely):
            after_task = _TASK.search(_without_prefix(previous).lower())
            self.weakly_closed |= bool(_WEAK_CLOSING.search(lower)) and not after_task

    def skip_routine(self, line: str) -> bool:
        """Pass over a line that `is_routine`. Returns False if `take` must read it all the same."""
        if self._in_traceback or self.stop:
            return False
        self._previous_line, self._line_moved = line, False
        return True

    def _take_exception(self, text: str) -> None:
        ignored, chained, uncaught = self._ignored_traceback, self._chained, self._uncaught
        doubtful = not (self._in_traceback and _SURELY_EXCEPTION.match(text))
        was_in_traceback = self._in_traceback
        self._in_traceback = self._ignored_traceback = self._chained = self._uncaught = False
        cause = stop_cause(text.lower())
        if cause and ("KeyboardInterrupt" in text or "SignalException" in text):
            self._note_stop(cause, text)
            if chained:
                self.error = None  # the earlier exception in the chain was part of the interruption
        elif cause == "time_limit":
            self._note_stop(cause, text)
        elif not ignored and not _NEVER_THE_CAUSE.search(text):
            kind = _kind(text.lower()) or "traceback"
            self._report(kind, text, refines=chained, doubtful=doubtful and kind == "traceback")
            # The line may be another thread's output, and the real exception may still follow.
            self._in_traceback = was_in_traceback and doubtful and not self.interrupted
            if uncaught and self.error:
                self.error = replace(self.error, uncaught=True)

    def _note_stop(self, cause: StopCause, line: str) -> None:
        """Record a request to stop, unless an earlier one that still holds explains it."""
        earlier = self.stop if self.stop and (self.stop.by_scheduler or self.interrupted) else None
        if earlier is None or explains(cause, earlier.cause):
            self.stop = Stop(cause, _shown(line))
        if cause == "time_limit":
            self._report("time_limit", line, refines=True)
        else:
            self.interrupted, self._moves_since_ending = True, 0

    def _report(self, kind: FaultKind, line: str, *, refines: bool, doubtful: bool = False) -> None:
        """Record the first error. One that `refines` may replace a generic traceback."""
        if self.interrupted and kind in ("traceback", "nccl"):
            # Stopping a run causes such errors in its workers and other ranks. But a run that only
            # got a signal may really fail in its handler, as when the save raises.
            only_signalled = self.stop and self.stop.cause == "signal"
            if not only_signalled or is_side_effect(kind, line):
                return
        replaces = refines or (self._error_is_doubtful and not doubtful)
        if self.error is None or (replaces and self.error.kind == "traceback"):
            self.error, self._moves_since_ending = Fault(kind, _shown(line)), 0
            self._error_is_doubtful = doubtful


def _shown(line: str) -> str:
    """Return the line for display: without a bar before it, masked and cut short."""
    return mask(after_bar(line).strip() or line.strip())[:MAX_TEXT_CHARS]


def _announces_end(lower: str, trained: bool) -> bool:
    """Return whether the lower-case line announces the end of training."""
    if not (words := _CLOSING.search(lower)) or _ONE_EPOCH.search(lower):
        return False
    before = lower[: words.start()][-100:]
    if _ONLY_PLANNED.search(before) or (
        _EARLY_STOPPING.match(words[0]) and _SETTING_UP.search(before)
    ):
        return False
    # Before any progress, `early stopping` may name a setting, and `tokenizer training complete` is
    # not about the model.
    vague = _EARLY_STOPPING.fullmatch(words[0]) or (
        words[0].startswith("training") and _OTHER_SUBJECT.search(before)
    )
    return trained or not vague


def _kind(lower: str) -> FaultKind | None:
    return next((kind for kind, pattern in _FAULTS.items() if pattern.search(lower)), None)


def _exception(line: str) -> str | None:
    """Return the line from the exception's name on, if it is the last line of a traceback."""
    if _EXCEPTION.match(line) and not _NOT_THE_EXCEPTION.match(line):
        return line
    match = None if line.startswith(("  ", "│")) else _EXCEPTION_AFTER_PREFIX.search(line, 0, 300)
    return line[match.start() :] if match else None
