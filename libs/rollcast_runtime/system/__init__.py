"""Everything that differs between Linux, macOS and Windows.

Both modules define these names, and `posix` documents them. At the top level they import only the standard
library, so that the watchdog can use them.
"""

import sys

if sys.platform == "win32":
    from rollcast_runtime.system import windows as _own
else:
    from rollcast_runtime.system import posix as _own

CAN_FORK = _own.CAN_FORK
FAMILIES_END_ALONE = _own.FAMILIES_END_ALONE
HAS_COLLECTIVES = _own.HAS_COLLECTIVES
OPEN_FILES_BLOCK = _own.OPEN_FILES_BLOCK
PYTHON = _own.PYTHON
REUSES_ADDRESSES = _own.REUSES_ADDRESSES
SIGNALS_INTERRUPT = _own.SIGNALS_INTERRUPT
Selector = _own.Selector

stop_signals = _own.stop_signals
hear_signals = _own.hear_signals
send_signal = _own.send_signal
block_signals = _own.block_signals
pause_handlers = _own.pause_handlers

Family = _own.Family
start_family = _own.start_family
end_family = _own.end_family
kill = _own.kill
kill_children_of = _own.kill_children_of
die_with = _own.die_with
is_orphan = _own.is_orphan
leave_pid_1 = _own.leave_pid_1
set_title = _own.set_title
user_id = _own.user_id
physical_memory = _own.physical_memory
queued_seconds = _own.queued_seconds
allow_many_files = _own.allow_many_files

byte_pipe = _own.byte_pipe
descriptor_of = _own.descriptor_of
keep_from_children = _own.keep_from_children
redirect = _own.redirect

sync_file = _own.sync_file
sync_folder = _own.sync_folder
link_file = _own.link_file
