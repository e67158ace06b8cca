"""Python runs this at start-up in every process that has `interpreter_variables()`."""

from tests.support.interpreter import prepare_interpreter

prepare_interpreter()
