source("common.R")
suppressMessages(library(lme4))

tight <- list(rhoend = 1e-10, maxfun = 1e5)

fields <- function(fit, cov_params, omitted = 0) {
  loglik <- logLik(fit)
  covariances <- setNames(c(VarCorr(fit)), names(getME(fit, "cnms")))
  mixed_fields(
    fixef(fit), cov_params, covariances, c(ranef(fit)), c(loglik) + omitted, attr(loglik, "df"),
    nobs(fit)
  )
}

linear <- function(data, formula, method) {
  control <- lmerControl("bobyqa", optCtrl = tight)
  fit <- lmer(as.formula(formula), read_table(data), REML = method == "REML", control = control)
  model <- list(data = data, formula = formula, family = "gaussian", link = "identity")
  c(model, method = method, sigma = sigma(fit), fields(fit, vcov(fit)))
}

generalized <- function(data, formula, family, nodes = 1) {
  # The check of the Hessian would object to the mere scale of age^2. That of the gradient stays.
  control <- glmerControl(
    "bobyqa", optCtrl = tight, tolPwrss = 1e-13, calc.derivs = TRUE, check.conv.hess = "ignore"
  )
  fit <- glmer(as.formula(formula), read_table(data), family, control, nAGQ = nodes)
  # With several nodes lme4 leaves out the log-likelihood of the saturated model.
  y <- getME(fit, "y")
  saturated <- -family(fit)$aic(y, fit@resp$n, y, weights(fit), 0) / 2
  method <- if (nodes == 1) "Laplace" else paste("adaptive Gauss-Hermite,", nodes, "nodes")
  c(
    list(data = data, formula = formula, family = family, link = family(fit)$link),
    method = paste("ML,", method),
    dispersion = 1,
    fields(fit, vcov(fit, use.hessian = TRUE), if (nodes == 1) 0 else saturated)
  )
}

herds <- "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
ticks <- "TICKS ~ factor(YEAR) + I(cHEIGHT / 100) + (1 | BROOD)"
correlated <- "Reaction ~ Days + (Days | Subject)"
independent <- "Reaction ~ Days + (Days || Subject)"

write_cases(
  "lme4", "lme4",
  paste(
    "bobyqa with rhoend=1e-10 and tolPwrss=1e-13. Errors of linear models are conditional on the",
    "covariances; the others come from the Hessian over all parameters."
  ),
  list(
    cbpp_agq25 = generalized("cbpp", herds, "binomial", 25),
    cbpp_laplace = generalized("cbpp", herds, "binomial"),
    contraception_slope = generalized(
      "Contraception", "use ~ age + I(age^2) + urban + livch + (urban | district)", "binomial"
    ),
    epil_offset = generalized(
      "epil", "y ~ trt + lage + V4 + offset(log(base / 4)) + (1 | subject)", "poisson"
    ),
    epil_slope = generalized(
      "epil", "y ~ lbase * trt + lage + period + (period | subject)", "poisson"
    ),
    grouseticks_poisson = generalized("grouseticks", ticks, "poisson"),
    grouseticks_poisson_agq25 = generalized("grouseticks", ticks, "poisson", 25),
    penicillin_crossed_ml = linear("Penicillin", "diameter ~ 1 + (1 | plate) + (1 | sample)", "ML"),
    sleepstudy_corr_ml = linear("sleepstudy", correlated, "ML"),
    sleepstudy_corr_reml = linear("sleepstudy", correlated, "REML"),
    sleepstudy_indep_ml = linear("sleepstudy", independent, "ML"),
    sleepstudy_indep_reml = linear("sleepstudy", independent, "REML"),
    verbagg_crossed = generalized(
      "VerbAgg", "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", "binomial"
    )
  )
)
