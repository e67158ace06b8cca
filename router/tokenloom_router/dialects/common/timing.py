"""TGI's timing headers, which it also sends on OpenAI's routes."""

from tokenloom_router.serving.submission import Submission


def timing_headers(call: Submission) -> dict[str, str]:
    seconds, generated = call.seconds(), max(choice.num_tokens for choice in call.choices)
    headers = {f"x-{phase}-time": int(1000 * value) for phase, value in seconds.items()} | {
        "x-time-per-token": int(1000 * seconds["inference"] / max(1, generated)),
        "x-compute-time": round(seconds["total"], 6),
        "x-prompt-tokens": len(call.choices[0].prompt_ids),
        "x-generated-tokens": generated,
    }
    return {name: str(value) for name, value in headers.items()}
