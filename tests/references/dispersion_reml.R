source("common.R")

# nlme's REML fit with a variance for each treatment.
restricted_case <- function(data, formula) {
  fit <- nlme::lme(
    weight ~ Treatment + sex + Lsize, read_table(data), ~ 1 | Litter,
    weights = nlme::varIdent(form = ~ 1 | Treatment),
    control = nlme::lmeControl(tolerance = 1e-10, msTol = 1e-12, niterEM = 100)
  )
  ratios <- coef(fit$modelStruct$varStruct, FALSE, allCoef = TRUE)
  list(
    data = data, formula = formula, loglik = c(logLik(fit)),
    coefficients = as.list(nlme::fixef(fit)),
    sds = I(fit$sigma * unname(ratios[c("Control", "High", "Low")]))
  )
}

write_cases(
  "dispersion_reml", "nlme", "lme with varIdent. The SDs are of Control, High and Low.",
  list(pups = restricted_case("pups", "weight ~ Treatment + sex + Lsize + (1 | Litter)"))
)
