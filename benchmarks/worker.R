# Times an R package on the job that measure.py passes as JSON. worker.py does the same for Python.

job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE))
suppressPackageStartupMessages(library(job$library, character.only = TRUE))
source("benchmarks/calls.R")
fit <- get(paste0("fit_", job$library))

data <- read.csv(job$csv, stringsAsFactors = TRUE)
bars <- unlist(job$model[c("random", "residual")])
groups <- unlist(strsplit(sub(".*\\| *([^)]*).*", "\\1", bars), "[:/]"))
for (name in c(groups, unlist(job$model$factors))) data[[name]] <- factor(data[[name]])

timed <- function() {
  start <- Sys.time()
  outcome <<- fit(job$model, data, job$variant)
  as.numeric(Sys.time() - start, units = "secs")
}

first <- timed()
warm <- numeric()
if (first < job$long_fit_seconds) {
  while (length(warm) < job$min_runs || (length(warm) < job$max_runs && sum(warm) < job$seconds)) {
    warm <- c(warm, timed())
  }
}

timing <- list(
  version = packageDescription(job$library)$Version,
  rows = nrow(data),
  seconds = if (length(warm)) median(warm) else first,
  warm_runs = length(warm)
)
jsonlite::write_json(c(timing, outcome), job$result, auto_unbox = TRUE, digits = NA, null = "null", na = "null")
