source("common.R")
suppressMessages(library(coxme))

# `formula` is as hetglmm reads it. In coxme a slope has no intercept unless one is written.
case <- function(data, formula, own = formula) {
  fit <- coxme(as.formula(own), read_table(data))
  variances <- lapply(VarCorr(fit), function(v) I(unname(if (is.matrix(v)) diag(v) else v)))
  list(
    data = data, formula = formula,
    coefficients = as.list(fixef(fit)),
    std_errors = I(unname(sqrt(diag(as.matrix(vcov(fit)))))),
    variances = I(unname(unlist(variances))),
    loglik = unname(fit$loglik["Integrated"])
  )
}

write_cases(
  "coxme", "coxme",
  "Laplace's approximation to the partial likelihood, at the joint mode, with Efron's ties.",
  list(
    intercept = case("trial", "Surv(t, d) ~ arm + x + size + (1 | centre)"),
    few_groups = case("trial", "Surv(t, d) ~ arm + x + (1 | region)"),
    slope = case("trial", "Surv(t, d) ~ arm + x + (x | centre)", "Surv(t, d) ~ arm + x + (1 + x | centre)"),
    nested = case("trial", "Surv(t, d) ~ arm + x + (1 | region/centre)"),
    crossed = case("trial", "Surv(t, d) ~ arm + x + (1 | centre) + (1 | rater)"),
    tied = case("trial", "Surv(month, d) ~ arm + x + (1 | centre)"),
    entry = case("trial", "Surv(entry, t, d) ~ arm + x + (1 | centre)"),
    strata_of_groups = case("trial", "Surv(t, d) ~ arm + x + size + strata(region) + (1 | centre)"),
    stratum_for_each = case(
      "trial", "Surv(t, d) ~ arm + x + strata(centre) + (0 + x | centre)",
      "Surv(t, d) ~ arm + x + strata(centre) + (x | centre)"
    )
  )
)
