"""The column names that TRL, LLaMA-Factory, ms-swift and OpenAI use.

Each group is in order of precedence, for rows that have several of its columns.
"""

from __future__ import annotations

import re
from functools import lru_cache

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = ("query", "question", "problem")
# These are appended to the query. In a row without a query, they are the query.
SUPPLEMENTS = ("input", "user_input", "context")
QUERIES = ("prompt", "instruction", *QUESTIONS, "input", "user_input", "user_prompt", "user_message", "context")
ANSWERS = ("completion", "response", "output", "answer", "target", "targets", "answer_key", "answers", "solution")
CHOSEN = ("chosen", "chosen_messages", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
SYSTEMS = ("system", "system_prompt", "system_message")
LABELS = ("label", "kto_tag")
MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask")
IMAGES = ("images", "image")
OTHER_MEDIA = ("videos", "audios")
KNOWN = frozenset(
    (
        *CONVERSATIONS,
        *QUERIES,
        *ANSWERS,
        *CHOSEN,
        *REJECTED,
        *SYSTEMS,
        *LABELS,
        *MASKS,
        *IMAGES,
        *OTHER_MEDIA,
        "rejected_images",
        "text",
        "content",
        "history",
        "tools",
        "functions",
        "margin",
        "chat_template_kwargs",
        "enable_thinking",
        "input_ids",
        "attention_mask",
    )
)


@lru_cache(maxsize=1024)
def normalize_name(name: object) -> str:
    """Return `name` in lowercase, with each run of whitespace and hyphens replaced by an underscore."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())
