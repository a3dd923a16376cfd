source("common.R")
library(survival)

case <- function(data, formula, times, ties = "efron") {
  table <- read_table(data)
  fit <- coxph(as.formula(formula), table, ties = ties, eps = 1e-11, model = TRUE)
  curve <- function(row) {
    found <- summary(survfit(fit, table[row, ], conf.type = "log-log"), times)
    list(predicted = found$surv, se = found$std.err, ci_lower = found$lower, ci_upper = found$upper)
  }
  list(
    data = data, formula = formula, ties = ties, times = times,
    coefficients = I(unname(coef(fit))), std_errors = I(unname(sqrt(diag(vcov(fit))))),
    loglik = fit$loglik[2], bic = BIC(fit),
    curves = lapply(c(1, 10), curve),
    zph = as.list(cox.zph(fit)$table[, "chisq"]),
    martingale = unname(resid(fit)[1:20]), deviance = unname(resid(fit, "deviance")[1:20])
  )
}

write_cases(
  "survfit", "survival",
  "coxph, with the curves of rows 1 and 10, the test of cox.zph and the first residuals.",
  list(
    plain = case("colon", "Surv(years, status) ~ treated + age + sex", c(1, 5)),
    tied = case("trial", "Surv(month, d) ~ rater + arm + x", c(3, 12)),
    breslow = case("trial", "Surv(month, d) ~ arm + x", c(3, 12), "breslow"),
    strata = case("trial", "Surv(month, d) ~ arm + x + strata(region)", c(3, 12)),
    recurrent = case("cgd", "Surv(tstart, tstop, status) ~ treat + age + strata(sex)", c(100, 250))
  )
)
