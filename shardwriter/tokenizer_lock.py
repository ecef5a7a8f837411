"""The lock that encoders and transforms hold while they call a tokenizer.

A Hugging Face tokenizer stores each call's padding and truncation settings in itself, so calls from two threads
must not overlap. One lock serves the whole process, because two transforms may share a tokenizer, and because an
object that held a lock of its own could not be pickled for a worker process.
"""

import os
import threading

tokenizer_lock = threading.Lock()

# A forked child inherits the lock, but not the thread that would release it. So a fork waits for its turn too.
os.register_at_fork(
    before=tokenizer_lock.acquire,
    after_in_parent=tokenizer_lock.release,
    after_in_child=tokenizer_lock.release,
)
