"""Python runs this at start-up in every process that has `interpreter_variables()`."""

from tests.support.interpreter import mend_loop_bounds, order_dot_products

mend_loop_bounds()
order_dot_products()
