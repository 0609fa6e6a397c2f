"""Where Lightning's loops continue."""

from typing import Any


def rewind_to_boundary(loop: dict[str, Any], step: int, steps_per_epoch: int) -> None:
    """Rewrites the fit loop's saved counters as a function of the step alone.

    Lightning reads from them which hook saved, and for some hooks it then skips an epoch, validates again
    or shifts the logs by a step. These values say that the epoch has yet to start, and that `step` has yet
    to be counted as complete, which is the one state that it continues rightly from at any step.
    """
    epoch, offset = divmod(step, steps_per_epoch)

    def counters(ready: int, done: int, completed: int) -> dict[str, int]:
        return {"ready": ready, "started": done, "processed": done, "completed": completed}

    loop["epoch_progress"] = dict.fromkeys(("total", "current"), counters(epoch + 1, epoch, epoch))
    loop["epoch_loop.batch_progress"] = {
        "total": counters(step, step, step - 1),
        "current": counters(offset, offset, offset - 1),
        "is_last_batch": False,
    }
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": counters(0, 0, 0),
        "current": counters(0, 0, 0),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step - 1
