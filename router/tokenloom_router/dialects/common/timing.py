"""TGI's timing headers, which it also sends on OpenAI's routes."""

from tokenloom_router.serving.submission import Submission


def timing_headers(submission: Submission) -> dict[str, str]:
    """Times are in whole milliseconds, but `x-compute-time` is in seconds."""
    seconds = submission.seconds()
    num_generated = max(choice.num_tokens for choice in submission.choices)
    headers = {
        **{f"x-{phase}-time": int(1000 * value) for phase, value in seconds.items()},
        "x-time-per-token": int(1000 * seconds["inference"] / max(1, num_generated)),
        "x-compute-time": round(seconds["total"], 6),
        "x-prompt-tokens": len(submission.choices[0].prompt_ids),
        "x-generated-tokens": num_generated,
    }
    return {name: str(value) for name, value in headers.items()}
