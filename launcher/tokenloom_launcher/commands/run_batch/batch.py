"""One batch: which of its lines have their output, across all the runs that it takes."""

from collections.abc import Iterable, Iterator

from tokenloom_launcher.commands.run_batch.input_file import shown
from tokenloom_launcher.commands.run_batch.ledger import Ledger, Match
from tokenloom_launcher.commands.run_batch.lines import (
    BadLine,
    OutputLine,
    RequestLine,
    Response,
    is_mishap,
    render_bad_line,
    render_response,
)
from tokenloom_launcher.commands.run_batch.models import Models
from tokenloom_launcher.commands.run_batch.output_file import OutputFile
from tokenloom_launcher.commands.run_batch.progress import Tally, say
from tokenloom_proto.errors import TokenloomError

LINES_PER_NOTE = 250_000  # which take some seconds to read


def fill(ledger: Ledger, lines: Iterable[RequestLine | BadLine], models: Models) -> None:
    for line in lines:
        if isinstance(line, BadLine):
            ledger.add_bad_line(line)
        else:
            ledger.add_request(line, models.queue_of(line))
        if ledger.num_lines % LINES_PER_NOTE == 0:
            say(f"Reading the input: {ledger.num_lines:,} lines so far")
    ledger.seal()


class Batch:
    """Keeps the output file, the ledger and the tally in step. Making one takes over what earlier runs have written.

    An answer is never dropped: one that does not belong to this batch stops the run before the file is changed. An
    error is kept only if it would come again. Otherwise its line is tried anew.
    """

    def __init__(self, ledger: Ledger, output: OutputFile, models: Models) -> None:
        self.ledger = ledger
        self.models = models
        self._output = output
        num_outdated = self._take_over()
        self.tally = Tally(ledger.num_lines, *ledger.count_outputs(), num_outdated)
        for line in ledger.bad_lines_left():
            self._write(line.number, render_bad_line(line), line.problem)

    def record(self, line: RequestLine, response: Response) -> None:
        stamp = self.models.error_stamp(line.number) if response.problem else self.models.answer_stamp(line.model)
        self._write(line.number, render_response(line, stamp, response), response.problem)
        self.tally.count_tokens(response.new_tokens)

    def put_in_order(self) -> None:
        self._output.check_untouched()
        if not self._output.consists_of(self.ledger.spans()):
            self._output.replace_by(self.ledger.spans())

    def outputs(self) -> Iterator[tuple[RequestLine | None, bytes]]:
        """Give each request, or None for a bad line, with its output line, in the input's order."""
        for line, span in self.ledger.requests_and_spans():
            yield line, self._output.line_at(span)

    def _write(self, number: int, text: bytes, problem: str) -> None:
        self.ledger.record(number, self._output.append(text), is_error=bool(problem))
        self.tally.count(number, problem)

    def _take_over(self) -> int:
        """Record the outputs that still hold, and count those that do not."""
        num_outdated = 0
        for position, output, span in self._output.read():
            match = self.ledger.match(output)
            if not output.is_error and (objection := self._objection(output, match)):
                raise TokenloomError(
                    f"{self._output.name} cannot be resumed: its line {position} answers {shown(output.custom_id)}"
                    f"{objection}. Choose another output file, or delete the answers that are no longer wanted"
                )
            if match and (not output.is_error or self._would_come_again(output, match)):
                self.ledger.record(match.number, span, output.is_error)
            else:
                num_outdated += 1
        return num_outdated

    def _objection(self, answer: OutputLine, match: Match | None) -> str | None:
        """Say why an answer does not belong to this batch, as the end of a sentence."""
        if not match:
            if number := self.ledger.number_of(answer.custom_id):
                return f", but line {number} of the input now asks something else"
            return ", which the input does not have"
        if answer.stamp != self.models.answer_stamp(match.model):
            return " with another model, or with other settings that change answers"
        return " a second time" if match.has_answer else None

    def _would_come_again(self, error: OutputLine, match: Match) -> bool:
        if match.has_answer:
            return False
        if error.status is None:
            return True
        return not is_mishap(error.status) and error.stamp == self.models.error_stamp(match.number)
