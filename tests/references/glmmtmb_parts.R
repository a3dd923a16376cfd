# The beta-binomial, extra zeros, and formulas for the dispersion.
source("common.R")

parts_case <- function(data, formula, family, label, zero = "~ 0", dispersion = "~ 1") {
  table <- read_table(data)
  fit <- glmmTMB::glmmTMB(
    as.formula(formula), table, family, as.formula(zero), as.formula(dispersion),
    control = polished_control()
  )
  parts <- c(cond = "", zi = "zero_inflation:", disp = "dispersion:")
  parts <- parts[c(TRUE, zero != "~ 0", dispersion != "~ 1")]
  named <- function(part, values) setNames(values, paste0(parts[part], names(values)))
  gather <- function(of) as.list(unlist(lapply(names(parts), function(p) named(p, of(p)))))
  rows <- table[c(1, 8, 15), ]
  predicted <- predict(fit, rows, type = "response", re.form = NA, se.fit = TRUE)
  list(
    data = data, formula = formula, family = label, link = family$link, zero_inflation = zero,
    dispersion = dispersion, loglik = c(logLik(fit)), n_params = attr(logLik(fit), "df"),
    coefficients = gather(function(p) glmmTMB::fixef(fit)[[p]]),
    std_errors = gather(function(p) summary(fit)$coefficients[[p]][, 2, drop = FALSE][, 1] |>
      setNames(names(glmmTMB::fixef(fit)[[p]]))),
    sigma = if (dispersion == "~ 1") sigma(fit),
    variances = I(sort(as.numeric(unlist(lapply(glmmTMB::VarCorr(fit)$cond, diag))))),
    own_mean = predict(fit, rows, type = "response"),
    fixed_mean = unname(predicted$fit), fixed_error = unname(predicted$se.fit)
  )
}

nbinom <- glmmTMB::nbinom2()
betabinomial <- glmmTMB::betabinomial
ticks <- "TICKS ~ factor(YEAR) + I(cHEIGHT / 100)"
herds <- "cbind(incidence, size - incidence) ~ factor(period)"

write_cases(
  "glmmtmb_parts", c("glmmTMB", "TMB"),
  "nlminb, then Newton's steps. Predictions are for rows 1, 8 and 15. Variances are sorted.",
  list(
    seeds = parts_case("orob2", "cbind(y, n - y) ~ seed * root", betabinomial(), "betabinomial"),
    herds = parts_case("cbpp", herds, betabinomial("probit"), "betabinomial"),
    calves = parts_case(
      "antibio", "cbind(y, n - y) ~ treatment", betabinomial("cloglog"), "betabinomial"
    ),
    ticks = parts_case(
      "grouseticks", "cbind(pmin(TICKS, 12), 12 - pmin(TICKS, 12)) ~ factor(YEAR) + (1 | BROOD)",
      betabinomial(), "betabinomial"
    ),
    seizures = parts_case(
      "epil", "cbind(pmin(y, 14), 14 - pmin(y, 14)) ~ trt + (1 | subject) + (1 | period)",
      betabinomial(), "betabinomial"
    ),
    zeros_capped = parts_case(
      "epil", "cbind(pmin(y, 14), 14 - pmin(y, 14)) ~ trt + lbase", betabinomial(), "betabinomial",
      "~ 1"
    ),
    zeros_herds = parts_case("cbpp", paste(herds, "+ (1 | herd)"), binomial(), "binomial", "~ 1"),
    zeros_seizures = parts_case(
      "epil", "y ~ lbase + trt + (1 | subject)", poisson(), "poisson", "~ lbase"
    ),
    zeros_articles = parts_case(
      "biochemists", "art ~ fem + kid5 + ment", nbinom, "negativebinomial", "~ ment"
    ),
    zeros_ticks = parts_case(
      "grouseticks", paste(ticks, "+ (1 | BROOD) + (1 | LOCATION)"), poisson(), "poisson", "~ 1"
    ),
    both_seizures = parts_case(
      "epil", "y ~ lbase + trt + (1 | subject)", nbinom, "negativebinomial", "~ 1", "~ trt"
    ),
    spread_sleep = parts_case(
      "sleepstudy", "Reaction ~ Days + (Days | Subject)", gaussian(), "gaussian",
      dispersion = "~ Days"
    ),
    spread_pups = parts_case(
      "pups", "weight ~ Treatment + sex + Lsize + (1 | Litter)", Gamma("log"), "gamma",
      dispersion = "~ Treatment"
    ),
    spread_ticks = parts_case(
      "grouseticks", paste(ticks, "+ (1 | BROOD) + (1 | LOCATION)"), nbinom, "negativebinomial",
      dispersion = "~ I(cHEIGHT / 100)"
    ),
    spread_gasoline = parts_case(
      "gasoline", "share ~ I(temp / 100) + (1 | batch)", glmmTMB::beta_family(), "beta",
      dispersion = "~ I(temp / 100)"
    ),
    spread_herds = parts_case("cbpp", herds, betabinomial(), "betabinomial", dispersion = "~ size")
  )
)
