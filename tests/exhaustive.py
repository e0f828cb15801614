"""Cases that repeat, on one more data set, float type or kind, a check that CI makes on others.

Each takes many seconds to compile, and with them all CI would run for an hour and a half.
`make test TESTS=path` runs them with the rest of that path.
"""

import re

# For each file and test, a pattern that is found in the parameters of those cases.
REPEATS = {
    "_kernels/test_devices.py": {
        "test_only_statistics_cross_devices": "shared",
        "test_eager_calls_with_every_option": "Explicit",
        "test_gradients_and_bad_values_cross_devices": "Auto",
        "test_inside_shard_map": "Auto",
    },
    "automatic/test_suite.py": {
        "test_the_whole_suite": "",
        "test_conformal_sets_and_alarms_of_the_chosen_model": "",
    },
    "em/test_hard_inputs.py": {
        "test_units_offsets_and_redundant_columns_change_nothing": "f64",
    },
    "em/test_reference.py": {
        "test_fixed_points_match_mclust": "satellite",
    },
    "em/test_transformations.py": {
        "test_only_statistics_cross_devices": "student|mixture-auto",
    },
    "fitting/test_conditioning.py": {
        "test_every_route_agrees_with_qr_on_awkward_data": "f64",
    },
    "fitting/test_hard_inputs.py": {
        "test_scaled_dummy_columns_lose_exactly_one": "shared|-2-",
        "test_redundant_columns_are_found_in_many_rows_and_columns": "shared",
    },
    "fitting/test_reference.py": {
        "test_posteriors": "smarket|default$|crabs|pima|waveform|f32-sat",
    },
    "fitting/test_regularizers.py": {
        "test_default_fallback_classifies_well": "digits",
    },
    "fitting/test_transformations.py": {
        "test_vmap_equals_a_loop": "full-shared",
        "test_gradients_with_respect_to_rows_and_weights": "l-shared",
        "test_few_shot_training_with_dead_features_and_an_empty_class": "shared",
    },
    "kinds/test_eigen.py": {
        "test_the_ranking_has_the_likelihoods_and_counts_of_mclust": "crabs|pima|wave|sat",
        "test_a_small_class_is_shrunk_only_where_no_maximum_exists": "EVE|VEV",
        "test_gradients_under_jit_and_vmap": "VEE|VEV",
        "test_redundant_columns_and_an_empty_class_change_nothing": "VEE|VEV",
    },
    "kinds/test_low_rank.py": {
        "test_wide_equals_dense": "full-shared",
        "test_class_subspaces_are_probabilistic_pca": "True",
        "test_float32_is_accurate_and_everything_else_works": "shared",
    },
    "outliers/test_null_distributions.py": {
        "test_classical_tests": "few",
    },
    "robust/test_fit_robust.py": {
        "test_determinants_are_as_low_as_robustbases": "vowel|waveform|satellite",
    },
    "select/test_leave_one_out.py": {
        "test_a_weighted_row_leaves_whole": "True|diagonal",
    },
    "simulate/test_exact_errors.py": {
        "test_ten_million_rows": "",
    },
    "sklearn/test_checks.py": {
        "test_check_estimator_on_searches": "Auto",
    },
    "test_transformations.py": {
        "test_model": "LDA|spherical|own kind",
    },
}


def is_repeat(node_id):
    file, _, case = node_id.removeprefix("tests/").partition("::")
    name, _, parameters = case.removesuffix("]").partition("[")
    pattern = REPEATS.get(file, {}).get(name)
    return pattern is not None and bool(re.search(pattern, parameters))
