# Cumulative link models, with one factor, with several, and with none.
source("common.R")

ordinal_case <- function(data, formula, link = "logit", n_quad = 1) {
  table <- read_table(data)
  response <- all.vars(as.formula(formula))[1]
  table[[response]] <- ordered(table[[response]])
  for (name in intersect(names(table), c("judge", "bottle", "RESP", "id"))) {
    table[[name]] <- factor(table[[name]])
  }
  is_mixed <- grepl("|", formula, fixed = TRUE)
  fit <- if (is_mixed) {
    control <- ordinal::clmm.control(gradTol = 1e-6)
    call <- list(as.formula(formula), table, link = link, nAGQ = n_quad, control = control)
    suppressWarnings(do.call(ordinal::clmm, call)) # of trial steps; the gradient is checked below
  } else {
    ordinal::clm(as.formula(formula), data = table, link = link)
  }
  stopifnot(max(abs(fit$gradient)) < 1e-2)
  names <- names(coef(fit))
  list(
    data = data, formula = formula, link = link, n_quad = n_quad, loglik = c(logLik(fit)),
    coefficients = as.list(coef(fit)), std_errors = as.list(sqrt(diag(vcov(fit)))[names]),
    variances = if (is_mixed) I(sort(unname(unlist(lapply(ordinal::VarCorr(fit), diag)))))
  )
}

write_cases(
  "ordinal", "ordinal", "clmm, or clm without random effects. Variances are sorted.",
  list(
    wine = ordinal_case("wine", "rating ~ temp + contact + (1 | judge)"),
    wine_quadrature = ordinal_case("wine", "rating ~ temp + contact + (1 | judge)", n_quad = 10),
    wine_fixed = ordinal_case("wine", "rating ~ temp * contact", "probit"),
    soup_nested = ordinal_case("soup", "SURENESS ~ PROD + (1 | RESP) + (1 | RESP:PROD)", "probit"),
    soup_crossed = ordinal_case("soup", "SURENESS ~ PROD + (1 | RESP) + (1 | SOUPTYPE)"),
    soup_slope = ordinal_case("soup", "SURENESS ~ PROD + (PROD | RESP)"),
    arthritis = ordinal_case("arthritis", "y ~ trt + factor(time) + baseline + (1 | id)")
  )
)
