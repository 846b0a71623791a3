"""Lists the known mistakes. Each function yields the hypotheses that apply to a failure; `fitting` tests them."""

from collections.abc import Callable, Iterator

from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.hypothesis import Hypothesis
from attncheck.diagnose.mistakes import breakdowns, layouts, masks, results, scores

Family = Callable[[Evidence], Iterator[Hypothesis]]

# Mistakes that change which keys a query sees, and nothing else.
OF_THE_MASK: tuple[Family, ...] = (
    masks.causality,
    masks.off_by_one,
    masks.ignored_masks,
    masks.inverted,
    masks.lost_ends,
)
# Mistakes that predict every value.
EXACT: tuple[Family, ...] = (
    *OF_THE_MASK,
    masks.padding_keys,
    masks.one_padding_key,
    masks.unused_slots,
    masks.attending_empty_rows,
    scores.scales,
    scores.ignored_terms,
    scores.misplaced_terms,
    scores.missing_descales,
    layouts.transposed,
    layouts.swapped_axes,
    layouts.round_robin,
    layouts.ignored_strides,
    layouts.ignored_page_table,
    results.lse_forms,
    results.dropout_rescale,
    results.group_sums,
    breakdowns.blank,
    breakdowns.empty_rows,
    breakdowns.hidden_first_block,
    breakdowns.maximum,
    breakdowns.softcap_overflow,
)
# Mistakes with a number that is fitted to the results. They include exact ones, so they are tried after those.
FITTED: tuple[Family, ...] = (
    scores.fitted_scale,
    masks.fitted_lost_keys,
    masks.fitted_extra_keys,
    results.fitted_factors,
    results.fitted_lse_offset,
)
