source("common.R")

beta_case <- function(data, formula) {
  glmmtmb_case(data, formula, glmmTMB::beta_family(), "beta", "phi")
}

write_cases(
  "beta", c("glmmTMB", "TMB"),
  paste(
    "beta_family by nlminb, then Newton's steps. Errors come from the Hessian over all parameters.",
    "Var(y) = mu (1 - mu) / (1 + phi)."
  ),
  list(
    no_random_effect = beta_case("gasoline", "share ~ gravity + pressure + I(temp / 100)"),
    random_intercept = beta_case("proportions", "y ~ x + treated + (1 | clinic)"),
    random_slope = beta_case("proportions", "y ~ x + treated + (x | clinic)"),
    crossed = beta_case("proportions", "y ~ x + treated + (1 | clinic) + (1 | rater)")
  )
)
