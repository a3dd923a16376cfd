# What the scripts share. Each runs in this folder, with the folder of tables as its argument.

# A warning from a fit, such as one of convergence, must stop its numbers from being written.
options(warn = 2)
invisible(Sys.setlocale("LC_COLLATE", "C"))

read_table <- function(name) {
  read.csv(file.path(commandArgs(TRUE)[1], paste0(name, ".csv")), stringsAsFactors = TRUE)
}

write_cases <- function(name, packages, method, cases) {
  software <- sapply(packages, function(p) format(packageVersion(p)), simplify = FALSE)
  document <- list(
    software = c(R = format(getRversion()), software), method = method, cases = cases
  )
  jsonlite::write_json(
    document, paste0(name, ".json"),
    auto_unbox = TRUE, digits = I(13), null = "null", pretty = TRUE
  )
}

# Newton's steps from near a minimum, since optimisers stop short of it.
polish <- function(par, gradient) {
  for (step in 1:3) par <- par - solve(numDeriv::jacobian(gradient, par), c(gradient(par)))
  stopifnot(max(abs(gradient(par))) < 1e-5)
  par
}

# The fields of a mixed model. `covariances` and `modes` are lists named by grouping factor.
mixed_fields <- function(coefficients, cov_params, covariances, modes, loglik, n_params, nobs) {
  block <- function(group, cov) {
    list(group = group, terms = I(colnames(cov)), cov = matrix(cov, nrow(cov)))
  }
  first_five <- function(group, values) {
    values <- as.matrix(values)[1:5, , drop = FALSE]
    list(group = group, levels = rownames(values), terms = I(colnames(values)), values = values)
  }
  list(
    nobs = nobs,
    coefficients = as.list(coefficients),
    std_errors = as.list(setNames(sqrt(diag(as.matrix(cov_params))), names(coefficients))),
    random_effect_covariance = unname(Map(block, names(covariances), covariances)),
    conditional_modes = unname(Map(first_five, names(modes), modes)),
    loglik = loglik,
    aic = 2 * n_params - 2 * loglik,
    bic = log(nobs) * n_params - 2 * loglik
  )
}

# What makes glmmTMB converge fully.
polished_control <- function() {
  optimizer <- function(start, objective, gradient, control) {
    found <- suppressWarnings(nlminb(start, objective, gradient)) # of trial steps that overflow
    found$par <- polish(found$par, gradient)
    found$objective <- objective(found$par)
    found
  }
  glmmTMB::glmmTMBControl(optimizer = optimizer)
}

# A fit by glmmTMB, whose dispersion parameter is written as `dispersion_name`.
glmmtmb_case <- function(data, formula, family, label, dispersion_name = "dispersion") {
  control <- polished_control()
  fit <- glmmTMB::glmmTMB(as.formula(formula), read_table(data), family, control = control)
  loglik <- logLik(fit)
  c(
    list(data = data, formula = formula, family = label, link = family$link),
    method = "ML, Laplace",
    setNames(list(sigma(fit)), dispersion_name),
    mixed_fields(
      glmmTMB::fixef(fit)$cond, vcov(fit)$cond, glmmTMB::VarCorr(fit)$cond,
      glmmTMB::ranef(fit)$cond, c(loglik), attr(loglik, "df"), nobs(fit)
    )
  )
}

# What a mixture cure model predicts for three rows. `uncured` and `latency` take a row's number.
cure_predictions <- function(covariates, uncured, latency) {
  lapply(c(1, 10, 20), function(i) {
    list(
      covariates = as.list(covariates[i, ]),
      prob_uncured = uncured(i),
      survival_uncured = latency(i),
      survival_population = 1 - uncured(i) + uncured(i) * latency(i)
    )
  })
}
