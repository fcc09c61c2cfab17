"""lossdsl against its peers. `make bench` runs this, and docs/performance.md gives the method."""

import os

# Before any Hugging Face library is imported, here or in a child process.
os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
