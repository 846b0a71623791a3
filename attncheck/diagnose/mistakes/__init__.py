"""Lists the known mistakes. Each function yields the hypotheses that apply to a failure; `fitting` tests them."""

from collections.abc import Callable, Iterator

from attncheck.diagnose.evidence import Evidence
from attncheck.diagnose.excerpt import Prediction
from attncheck.diagnose.hypothesis import Hypothesis
from attncheck.diagnose.mistakes import (
    breakdowns,
    gradients,
    layouts,
    masks,
    online_softmax,
    reads,
    results,
    scores,
    softcap,
)

Family = Callable[[Evidence], Iterator[Hypothesis | Prediction]]

# Mistakes that give hidden keys another score. Each is told which keys a probe has shown the queries to see.
LEAKS = (softcap.leaking,)
# Mistakes that change which keys a query sees, and nothing else.
OF_THE_MASK: tuple[Callable[[Evidence], Iterator[Hypothesis]], ...] = (
    masks.causality,
    masks.off_by_one,
    masks.ignored_masks,
    masks.inverted,
    masks.lost_padding,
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
    scores.term_factors,
    scores.missing_descales,
    online_softmax.unscaled_fp8_weights,
    softcap.forms,
    softcap.after_mask,
    gradients.wrong_terms,
    layouts.transposed,
    layouts.swapped_axes,
    layouts.round_robin,
    layouts.ignored_strides,
    layouts.borrowed_strides,
    layouts.ignored_page_table,
    results.lse_forms,
    results.dropout_rescale,
    results.group_sums,
    breakdowns.blank,
    breakdowns.empty_rows,
    breakdowns.hidden_first_block,
    breakdowns.hidden_last_split,
    breakdowns.maximum,
    breakdowns.padding_in_the_backward,
    softcap.overflow,
)
# Data from some other place. The exact mistakes of layout are among these, and say more.
MISREAD: tuple[Family, ...] = (
    reads.other_places,
    reads.other_strides,
    reads.page_zero,
    reads.lost_channels,
    reads.joined_sequences,
    reads.misread_options,
)
# Mistakes with a number that is fitted to the results. They include exact ones, so they are tried after those.
FITTED: tuple[Family, ...] = (
    scores.fitted_scale,
    scores.partly_ignored_terms,
    masks.fitted_lost_keys,
    masks.fitted_extra_keys,
    results.fitted_factors,
    results.fitted_lse_offset,
    gradients.fitted_derivative,
)
# Mistakes with a number for each row, which say only which step is wrong.
GENERAL: tuple[Family, ...] = (
    online_softmax.fitted_denominators,
    online_softmax.fitted_tile_weights,
    gradients.fitted_delta,
    gradients.fitted_query_weights,
    reads.misplaced_results,
)
TIERS = (EXACT, MISREAD, FITTED, GENERAL)
