"""The program in which W&B's client runs. `wandb_process.py` starts it, and says why.

It follows a file of JSON lines on its standard input: the run's options, then the rows, then the
ending. It imports nothing of ours, so that it starts without torch.
"""

import base64
import io
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

REPLY = "reply: "
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_POLL_SECONDS, _RETRY_SECONDS = 0.1, 3
_received: set[int] = set()


def main(mode: str, parent: int) -> None:
    # A scheduler signals every process of a job, and the run's last rows are still to come.
    for number in SIGNALS:
        signal.signal(number, lambda received, _: _received.add(received))
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    messages = _follow()
    try:
        run = _open(next(messages), mode, parent)
        free_place, axes = run.step, set[str]()
        while "exit_code" not in (message := next(messages)):
            if message["place"] is None or message["place"] >= free_place:
                _define_axes(run, message["numbers"], axes)
                _log(run, message)
                free_place = (message["place"] or free_place) + 1
        where = {"folder": os.path.dirname(run.dir)} if run.offline else {"url": run.url}
        if message["preempted"]:
            run.mark_preempting()
        run.finish(exit_code=message["exit_code"])
        _reply(where)
    except Exception as error:
        if _received:
            # The client's own helper process does not survive SIGTERM, so go with it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        _reply({"error": str(error) or repr(error)})
        # The client's handler at exit would wait for the server again.
        os._exit(1)


def _open(options: dict[str, Any], mode: str, parent: int) -> Any:
    sys.argv = options.pop("argv")
    import wandb

    if mode != "offline" and not wandb.login(prompt=False, verify=False):
        if mode == "online":
            raise RuntimeError("there is no login. Run `wandb login` to change that")
        mode = "offline"
    settings = wandb.Settings(
        program=sys.argv[0],
        console="off",
        silent=False,
        x_stats_pid=parent,
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", 30)),
        finish_timeout=0,
        # The Stop button on the run's page.
        stop_fn=lambda: os.kill(parent, signal.SIGINT),
    )
    if mode == "offline":
        return wandb.init(mode="offline", settings=settings, **options)
    return wandb.init(mode="online", resume="allow", settings=settings, **options)


def _define_axes(run: Any, names: Iterable[str], defined: set[str]) -> None:
    """One pattern for each prefix, since of two that overlap the client takes either."""
    patterns = {name.partition("/")[0] + "/*" if "/" in name else name for name in names}
    for pattern in sorted(patterns - defined - {"epoch", "step"}):
        run.define_metric(pattern, step_metric="step" if pattern == "train/*" else "epoch")
        defined.add(pattern)


def _log(run: Any, message: dict[str, Any]) -> None:
    """Log a row. Retry while the server is away, which the client needs for each table."""
    from wandb.errors import CommError

    while True:
        media = {key: _media(**parts) for key, parts in message["media"].items()}
        try:
            run.log(message["numbers"] | media, step=message["place"], commit=True)
            return
        except CommError:
            if _received:
                raise
            time.sleep(_RETRY_SECONDS)


def _media(kind: str, **parts: Any) -> Any:
    import wandb
    from PIL import Image

    if kind == "picture":
        return wandb.Image(Image.open(io.BytesIO(base64.b64decode(parts["png"]))))
    if kind == "table":
        return wandb.Table(**parts, allow_mixed_types=True)
    return wandb.plot.line_series(**parts)


def _follow() -> Iterator[dict[str, Any]]:
    line = b""
    while True:
        line += sys.stdin.buffer.readline()
        if line.endswith(b"\n"):
            yield json.loads(line)
            line = b""
        else:
            time.sleep(_POLL_SECONDS)


def _end_with(parent: int) -> None:
    """Exit when the run does, so that a killed run never writes beside its resumed launch."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def _reply(reply: dict[str, Any]) -> None:
    print(f"\n{REPLY}{json.dumps(reply)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
