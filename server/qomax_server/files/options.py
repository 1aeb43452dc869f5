"""The options of reading a result file."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ResultFileOptions:
    """The column names and the text format of a result file.

    For an optional column, None selects a column with a standard name, and "" selects none.
    """

    arm_column: str = "arm"
    reward_column: str = "reward"
    task_column: str | None = None
    state_column: str | None = None
    seconds_column: str | None = None
    cost_column: str | None = None
    wide_columns: Sequence[str] = ()
    """If set, each of these columns has the rewards of the arm that it is named after."""
    arm: str | None = None
    """If set, this is the arm of every row, and `arm_column` is not read."""
    sheet: str | None = None
    """None selects the only sheet of a workbook that has the required columns."""
    decimal: str | None = None
    """None detects the separator from the rewards, or else from the costs and durations."""
    encoding: str = "utf-8"

    @property
    def required_columns(self) -> list[str]:
        """The columns that the file must have."""
        arm_columns = [] if self.arm else [self.arm_column]
        columns = [*(self.wide_columns or [*arm_columns, self.reward_column])]
        columns += filter(None, [self.task_column, self.state_column])
        # A solver's run time can be both its reward and its duration.
        return columns + [
            column
            for column in dict.fromkeys([self.seconds_column, self.cost_column])
            if column and column not in columns
        ]
