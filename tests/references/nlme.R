source("common.R")
library(nlme)

control <- lmeControl(
  maxIter = 500, msMaxIter = 2000, msMaxEval = 5000, tolerance = 1e-10, msTol = 1e-12,
  apVar = FALSE
)
by_visit <- varIdent(form = ~ 1 | visit)

# `bar` and `residual` are the same model in hetglmm's words.
lme_case <- function(data, fixed, bar, residual, random, correlation, weights = NULL,
                     method = "REML") {
  table <- read_table(data)
  table <- table[order(table$id, table$step), ]
  fit <- lme(
    as.formula(fixed), table, random, correlation, weights,
    method = method, control = control
  )
  modes <- ranef(fit)
  list(
    data = data, formula = paste(fixed, "+", bar), residual = residual, reml = method == "REML",
    loglik = c(logLik(fit)), names = names(fixef(fit)), coefficients = unname(fixef(fit)),
    std_errors = unname(sqrt(diag(vcov(fit)))),
    cov_re = unname(as.matrix(fit$modelStruct$reStruct[[1]])) * fit$sigma^2,
    variances = unname(c(tapply(attr(fit$residuals, "std")^2, table$step, mean))),
    correlations = I(unname(coef(fit$modelStruct$corStruct, unconstrained = FALSE))),
    levels = rownames(modes)[1:5], modes = unname(as.matrix(modes)[1:5, , drop = FALSE])
  )
}

oats <- list("oats", "y ~ Variety + nitro", "(1 | Block)")
jaws <- list("jaws", "y ~ Sex * age", "(age | id)", "ar1(visit | id)", ~ age | id)
lag <- corAR1(form = ~ step | id)
in_plot <- ~ step | Block / id
cases <- list(
  "ar1 and a slope" = c(jaws, list(lag)),
  "ar1 and a slope, ML" = c(jaws, list(lag), method = "ML"),
  "ar1 and an intercept" = list(
    "depression", "y ~ treatment + visit", "(1 | id)", "ar1(visit | id)", ~ 1 | id, lag
  ),
  "ar1h and an intercept" = list(
    "depression", "y ~ baseline + visit", "(1 | id)", "ar1h(visit | id)", ~ 1 | id, lag, by_visit
  ),
  "us in blocks" = c(oats, list("us(visit | id)", ~ 1 | Block, corSymm(form = in_plot), by_visit)),
  "cs in blocks" = c(oats, list("cs(visit | id)", ~ 1 | Block, corCompSymm(form = in_plot))),
  "ar1 in blocks, ML" = c(
    oats, list("ar1(visit | id)", ~ 1 | Block, corAR1(form = in_plot), method = "ML")
  )
)

write_cases(
  "nlme", "nlme", "Correlated residuals beside random effects.",
  lapply(cases, function(arguments) do.call(lme_case, arguments))
)
