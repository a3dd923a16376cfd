# R's fits at their default settings, run by `harness.run_r`. Prints JSON.

timed <- function(fit_once, repeats) {
  seconds <- numeric(repeats)
  for (k in seq_len(repeats)) seconds[k] <- system.time(fit <- fit_once())[["elapsed"]]
  list(seconds = median(seconds), loglik = c(logLik(fit)))
}

# A Gaussian model is fitted by REML.
lme4_fit <- function(table, formula, family, repeats = 1) {
  library(lme4)
  formula <- as.formula(formula)
  timed(function() {
    if (family == "gaussian") lmer(formula, table) else glmer(formula, table, family)
  }, repeats)
}

# The mean time to score one pair, over the columns beside `y` and `study`.
lme4_pairs <- function(table) {
  seconds <- sapply(table[setdiff(names(table), c("y", "study"))], function(pair) {
    lme4_fit(cbind(table[c("y", "study")], pair), "y ~ pair + (pair | study)", "binomial")$seconds
  })
  list(seconds = mean(seconds))
}

glmmtmb_fit <- function(table, formula, family) {
  library(glmmTMB)
  fit <- timed(function() glmmTMB(as.formula(formula), table, family), 1)
  peak <- grep("^VmHWM", readLines("/proc/self/status"), value = TRUE)
  c(fit, megabytes = as.numeric(gsub("\\D", "", peak)) / 1024)
}

coxph_fit <- function(table, formula, repeats) {
  library(survival)
  timed(function() coxph(as.formula(formula), table), repeats)
}

coxme_fit <- function(table, formula, repeats) {
  library(coxme)
  fit <- NULL
  seconds <- timed(function() fit <<- coxme(as.formula(formula), table), repeats)$seconds
  list(seconds = seconds, loglik = fit$loglik[["Integrated"]])
}

flexsurv_fit <- function(table, latency) {
  library(flexsurv)
  formula <- Surv(years, death) ~ sex
  timed(function() {
    if (latency == "flexible") return(flexsurvspline(formula, data = table, bhazard = background, k = 2))
    flexsurvreg(formula, data = table, bhazard = background, dist = latency)
  }, 3)
}

mmrm_fit <- function(table, formula, repeats, method = "Satterthwaite", vcov = NULL) {
  library(mmrm)
  table$USUBJID <- factor(table$USUBJID)
  timed(function() mmrm(as.formula(formula), table, method = method, vcov = vcov), repeats)
}

mmrm_bcva <- function(table) as.list(mmrm::bcva_data)

clmm_fit <- function(table, formula, repeats = 1) {
  library(ordinal)
  response <- all.vars(as.formula(formula))[1]
  table[[response]] <- ordered(table[[response]])
  for (name in intersect(names(table), c("RESP", "g", "h"))) table[[name]] <- factor(table[[name]])
  timed(function() do.call(clmm, list(as.formula(formula), table)), repeats)
}

glmmtmb_parts <- function(table, formula, family, zero = "~ 0", dispersion = "~ 1", repeats = 1) {
  library(glmmTMB)
  parts <- lapply(c(formula, zero, dispersion), as.formula)
  timed(function() glmmTMB(parts[[1]], table, get(family)(), parts[[2]], parts[[3]]), repeats)
}

glmmtmb_salamanders <- function(table) as.list(glmmTMB::Salamanders)

# The seconds of what follows a linear fit. Kenward and Roger's test includes the fit, as ours does.
linear_analysis <- function(table, formula, with_kenward_roger) {
  library(emmeans)
  library(pbkrtest)
  emm_options(lmer.df = "satterthwaite", lmerTest.limit = Inf)
  fit_once <- function() do.call(lmerTest::lmer, list(as.formula(formula), table))
  fit <- fit_once()
  means <- function() emmeans(fit, "visit", by = "arm")
  calls <- list(
    anova = function() anova(fit),
    means = function() summary(means()),
    tukey = function() summary(pairs(means()), infer = TRUE),
    dunnett = function() summary(contrast(means(), "trt.vs.ctrl"), infer = TRUE),
    kenward_roger = if (with_kenward_roger) function() anova(fit_once(), ddf = "Kenward-Roger")
  )
  lapply(Filter(Negate(is.null), calls), function(call) {
    median(replicate(3, system.time(call())[["elapsed"]]))
  })
}

coxme_eortc <- function(table) as.list(get(data(eortc, package = "coxme")))

arguments <- commandArgs(TRUE)
table <- read.csv(arguments[2], stringsAsFactors = TRUE)
settings <- jsonlite::fromJSON(arguments[3])
result <- suppressMessages(suppressWarnings(do.call(arguments[1], c(list(table), settings))))
cat(jsonlite::toJSON(result, auto_unbox = TRUE, digits = NA))
