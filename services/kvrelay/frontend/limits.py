"""The most that one request may ask for. docs/api.md states each figure."""

MAX_BODY_BYTES = 16 * 2**20
MAX_FETCHED_BYTES = 64 * 2**20
"""The stored responses that one request refers to."""
MAX_NESTING = 64
MAX_BRACKETS = 2**18
"""Parsing holds the GIL, and millions of tiny arrays would hold it for seconds."""
MAX_COMMAS = 2**22
MAX_STRINGS = 2**19
"""Likewise for numbers, and for strings and keys."""
MAX_BATCH_TOKENS = 2**22
"""Of all prompts of a request together."""
MAX_CHOICES = 2048
"""Prompts times n."""
MAX_N = 128
MAX_MESSAGES = 16384
MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 1024
MAX_STOP_TOKENS = 1024
MAX_LOGIT_BIASES = 4096
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 128
MAX_BAD_WORD_TOKENS = 2**14
"""Of all bad words together, each with and without a leading space."""
MAX_LISTED_TOKENS = 2**22
"""Allowed tokens and those of bad words, times the prompts, each of which carries them."""
MAX_TOP_LOGPROBS = 20
MAX_CACHE_SALT_CHARS = 1024
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARS = 256
MAX_PARALLEL_CALLS = 64
"""In one answer that a grammar binds."""
MAX_GRAMMAR_BYTES = 2**19
MAX_CUSTOM_GRAMMAR_CHARS = 2**14
"""Of a custom tool's Lark grammar or regex."""
MAX_BOUND_SUBSCHEMAS = 3072
"""In all tools of a request. Beyond it a grammar binds only the strict ones' arguments."""
MAX_BATCH_GRAMMAR_BYTES = 2**25
"""A grammar's bytes times the prompts, each of which carries it to the workers."""
MAX_ECHO_ENTRIES = 2**21
"""Prompt tokens times n times (1 + logprobs): a small request must not ask for a vast answer."""
MAX_ECHO_CHARS = 2**25
MAX_TOKENIZE_TOKENS = 2**20
"""/tokenize goes beyond the context, since clients use it to decide where to cut a text."""

CONNECTION_BYTES = 2**15
"""The least that a request draws on the memory budget. As many connections as fit may be open."""
BODY_SILENCE_S = 30.0
BODY_TIMEOUT_S = 300.0
"""A body may pause for the first, and must have arrived within the second."""
MAX_UNREAD_ENTRIES = 32768
MAX_UNREAD_ENTRIES_PER_CHOICE = 256
"""A stream may fall behind by the sum of these two. A token and each top logprob are an entry."""
KEEP_ALIVE_S = 5.0
"""How often a stream is checked for silence, which a dialect may fill with an event."""
READ_TIMEOUT_S = 300.0
"""How long a client may take to read what is left once generation has ended."""
MAX_CALLER_ID_CHARS = 200
"""The rest of an X-Request-Id is dropped."""
MAX_REFUSAL_LINES_PER_S = 200
