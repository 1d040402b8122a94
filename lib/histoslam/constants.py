"""Constants that several layers share. The strings are stored in result files, so they must not change."""

TUMOR_TARGET = "tumor"  # the built-in target, which separates tumor slides from normal slides
NORMAL = "normal tissue"  # the class of normal slides, which SLAM adds to a target's classes
UNKNOWN_HOSPITAL = "UNKNOWN"  # the hospital of a patient for whom none is recorded

# The values of a target's `kind`.
CLASSES_KIND = "classes"
NUMBER_KIND = "number"
SURVIVAL_KIND = "survival"

REGRESSION_BASELINE_METHOD = "all_tiles"  # the baseline method for a numeric or survival target
RESEARCH_ONLY_NOTICE = "For research use only. Not for diagnosis or treatment."
MPP_RANGE = (0.05, 10.0)  # plausible scanner resolutions in µm per pixel; a default of 72 dpi would be 353
SIMULATED_MASK_MPP = 8.0  # the resolution of a simulated slide's tumor mask, in µm per pixel
CHANNEL_COLUMNS = ["z_positive", "z_negative", "z_normal"]  # a heatmap's values, in maps.csv
