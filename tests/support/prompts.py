VARIED = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8, 13,",
    "很好，今天的天气",  # noqa: RUF001
    "Der schnelle braune Fuchs",
    "SELECT name FROM users WHERE",
    "<|im_start|>user\nExplain gravity briefly.<|im_end|>\n<|im_start|>assistant\n",
    "Dear hiring manager,",
    "🦜🦜🦜 parrots are",
    '{"name": "Ada", "age":',
    "A",
    "   leading spaces and\ttabs",
    "Q: What is 17 times 3?\nA:",
    "Photosynthesis converts light into chemical energy. " * 12,
    "# Shopping list\n\n- milk\n- eggs\n-",
    "Привет, как дела?",
    "In 1969, astronauts",
    "int main(void) {",
    " ".join(f"Step {i} takes {i * 7 % 11} minutes." for i in range(40)),
]

# The real model goes on with " six seven eight nine ten eleven".
COUNTING = "one two three four five six seven eight nine ten eleven one two three four five"
