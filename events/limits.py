"""All limits and timeouts that are not configurable."""

KIB = 1024
MIB = 1024 * KIB

# Event log
MAX_INLINE_EVENT_BYTES = 256 * KIB  # A larger event is stored as a blob.
OUTAGE_TIMEOUT_SECONDS = 900  # How long a read or an append waits for an unreachable server.
ACK_TIMEOUT_SECONDS = 9  # A task with no heartbeat for this long is redelivered to another worker.
HEARTBEAT_INTERVAL_SECONDS = 2
POOL_IDLE_TIMEOUT_SECONDS = 600  # The consumers of a private pool expire after this much inactivity.

# Tasks
MAX_TASKS_PER_ROLE = 256  # Concurrent tasks in one process.
MAX_CLAIMS_WITHOUT_PROGRESS = 25  # Consecutive task.claimed events with no model reply between them.
MAX_TRANSIENT_ERRORS = 8  # Consecutive errors of one task or one model.
MAX_BACKOFF_SECONDS = 120
MAX_ROUNDS_WITHOUT_PROGRESS = 3
MAX_REQUEST_REDELIVERIES = 12  # Redeliveries to other hosts before a run request is rejected.
TASK_PORT_RANGE = range(20_000, 32_000)  # Below the kernel's ephemeral port range.
PORTS_PER_TASK = 8

# Publication
MAX_MERGE_ATTEMPTS = 3  # A merge is retried when the target branch moves during the attempt.
FORGE_TIMEOUT_SECONDS = 120  # For one invocation of gh or glab.
MAX_FORGE_BODY_CHARACTERS = 60_000
NOTIFY_TIMEOUT_SECONDS = 20
MAX_NOTIFY_ATTEMPTS = 3

# Input
MAX_SPEC_BYTES = 8 * MIB
MAX_SPEC_FILES = 500
MAX_USER_TEXT_CHARACTERS = 100_000  # For one answer or steer.
MAX_PLAN_ITEMS = 500
MAX_WORKFLOW_DEPTH = 5

# Agents
MAX_MODEL_ATTEMPTS = 15  # For one call. With backoff, this covers an outage of 15 minutes.
MAX_BILLED_ATTEMPTS = 5  # Attempts of one call that the provider may have billed.
ATTEMPTS_BEFORE_FALLBACK = 3
FALLBACK_THRESHOLD_SECONDS = 30  # If a model requires a longer wait, its fallback model is used.
MAX_RETRY_AFTER_SECONDS = 1200  # Upper bound on a provider's Retry-After value.
AGENT_START_TIMEOUT_SECONDS = 120
USAGE_LIMIT_POLL_SECONDS = 600  # Retry interval when an agent does not report when its usage limit resets.
MAX_USAGE_LIMIT_WAIT_DAYS = 8  # Some subscriptions reset weekly.
MAX_REPLY_TOKENS = 32_000  # Includes reasoning tokens.
OLLAMA_CONTEXT_TOKENS = 32_768  # The context window that is requested from Ollama.
MAX_SEARCH_QUERIES = 5  # For one web search.
SEARCH_RESULT_TOKENS = 60_000  # Budget reserved for the pages that one web search retrieves.
MAX_CONTEXT_TOKENS = 160_000  # Compaction threshold, even if the model's context window is larger.
MAX_IDLE_TURNS = 3  # Turns without progress before each escalation step for a stuck agent.
MAX_GATE_REPAIR_TURNS = 30
MAX_GATE_REPAIR_USD = 2.0  # The task that repairs detected gates starts no turn after spending this.
MAX_TOOL_OUTPUT_CHARACTERS = 16_000  # The part of one command's output that the model receives.
MAX_READ_CHARACTERS = 60_000  # For one file read.
MAX_MCP_TOOLS = 100  # For one role. OpenAI accepts 128 tools, including the built-in ones.
MAX_MCP_IMAGES = 4  # In one result.
MAX_MCP_IMAGE_BYTES = 3 * MIB
MAX_DIFF_CHARACTERS = 80_000
MAX_OUTPUT_BYTES = 32 * MIB  # A command that writes more is terminated.

# Workspaces
MAX_COMMAND_BYTES = 120 * KIB  # Just below the kernel's limit for one argument.
MAX_BACKGROUND_COMMANDS = 8  # Concurrent commands of one task.
MAX_FILE_BYTES = 100 * MIB  # A larger file is never read, regardless of the `file_mb` setting.
MAX_SNAPSHOT_BYTES = 512 * MIB  # Total size of the new files in one snapshot.
DEFAULT_DISK_BYTES = 20 * 1024 * MIB  # Default of `sandbox.disk_mb`, unless half of the free space is less.
MAX_DIRECTORY_DEPTH = 100
WORKSPACE_RETENTION_DAYS = 7  # A pooled workspace that is unused for this long is deleted.
