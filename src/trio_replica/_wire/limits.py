"""Every size limit of the protocol. Each is far above what a launcher really sends.

Without them, one peer could make another buffer without end. A sender checks the same limits as
the receiver, so that a value that is too large raises in its caller and ends no replica.
"""

KIB = 1024
MIB = 1024 * KIB

MAX_RANK = 65_535
MAX_SPARES = 256
MAX_WAITING_QUESTIONS = 16
MAX_FREE_RANGES = 256  # Any further free seats are waited for, as if their holders were expected.
MAX_SECONDS = 1e9
MAX_NESTING = 64
MAX_NAME_CHARS = 1024
MAX_DETAIL_CHARS = 4096

MAX_RESULT_BYTES = MIB
MAX_CONFIG_BYTES = 64 * KIB
MAX_FAILURE_DATA_BYTES = 64 * KIB
MAX_ANSWER_BYTES = MIB

MAX_CHANNELS = 256
MAX_ADDRESSEE_BYTES = 32 * KIB  # What a `post` may spend on naming them, beside the largest value.
MESSAGE_OVERHEAD_BYTES = 128  # What it costs to hold a message, beside its value.

# The kernel of a peer that is not reading has room for this much, and for a little more.
BULK_BYTES = 32 * KIB
# Fewer bytes than this are no sign of progress. They may be beats, or the last bit of a packet
# that a stuck peer's kernel finds room for.
PROGRESS_BYTES = 2 * KIB

MAX_HANDSHAKE_LINE = 96 * KIB
MAX_LINE = MAX_RESULT_BYTES + 64 * KIB
MAX_REPORT_LINE = 32 * MIB
